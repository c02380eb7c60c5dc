"""Whether a model's calls will compute each shared prefix once, as a budget of distinct tokens assumes."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from plait._model.anatomy import backbones_of, is_compiled, is_peft, multimodal_backbones_of, transformers_models
from plait._model.compact.routes import Routes
from plait._model.compact.settings import ModuleScan
from plait._model.forwards import installed

_COUNT_PADDED = "Use count='padded'."


def why_prefixes_are_not_shared(model: Any, *, training: bool) -> str | None:
    """Return why the model would compute a shared prefix for each row, or None. The model is not called.

    The text is a clause and then a sentence with the cure: "the model is not compacted. Call plait.compact...".
    A model that could not be tried yet, such as a sharded one, is judged by its modules alone.

    Args:
        training: Whether the calls will be made in training mode, whichever mode the model is in now.
    """
    backbones = backbones_of(model) if isinstance(model, Module) else {}
    if not backbones:
        return f"{type(model).__name__} holds no transformers model for compact to serve. {_COUNT_PADDED}"
    if reason := _in_outer_modules(model):
        return reason
    for backbone in backbones.values():
        if not installed(backbone):
            return "the model is not compacted. Call plait.compact(model) first."
        reason = _in_routes(backbone, installed(backbone).finder.latest) or _in_settings(backbone, training=training)
        if reason:
            return reason
    for multimodal in multimodal_backbones_of(model).values():
        if installed(multimodal) and (reason := _in_routes(multimodal, installed(multimodal).finder.latest)):
            return reason
    return None


def _in_outer_modules(model: Module) -> str | None:
    for head in transformers_models(model).values():
        if head.config.is_encoder_decoder:
            return f"{type(head).__name__} is an encoder-decoder, whose rows share no prefixes. {_COUNT_PADDED}"
    modules: list[Any] = list(model.modules())
    if any(is_compiled(module) and backbones_of(module) for module in modules):
        return "the whole model is compiled. Compile its layers instead."
    if any(is_peft(module) and module.active_peft_config.is_prompt_learning for module in modules):
        return f"the adapter puts virtual tokens before each row. {_COUNT_PADDED}"
    return None


def _in_routes(backbone: Module, routes: Routes) -> str | None:
    name = type(backbone).__name__
    is_encoder = f"{name} is an encoder, whose rows share no prefixes. {_COUNT_PADDED}"
    if not routes.was_tried:
        directions = {module.is_causal for module in backbone.modules() if hasattr(module, "is_causal")}
        return is_encoder if directions == {False} else None
    if routes.flat is None:
        return f"{name} does not run flat, since {routes.why_not_flat}. {_COUNT_PADDED}"
    if not routes.flat.causal:
        return is_encoder
    if routes.flat.is_recurrent and not routes.flat.carries_states:
        return f"{name}'s recurrent layers cannot continue from a state, so they get whole rows. {_COUNT_PADDED}"
    return None


def _in_settings(backbone: Any, *, training: bool) -> str | None:
    share = installed(backbone).router.share
    if share is False:
        return "the model was compacted with share=False. Call plait.compact(model) without it."
    scan = ModuleScan(backbone)  # anew, since an adapter may have come after the last call
    if training and share is None and scan.has_dropout():
        return (
            "dropout is on, and shared tokens would share their masks. Set the dropout of the model and of any "
            "adapter to 0, or call plait.compact(model, share=True)."
        )
    if scan.has_hooks():
        return "a hook inside the model may expect the batch's shape. Remove the hook."
    switches = ("output_attentions", "output_hidden_states") if training else ("output_attentions",)
    for switch in switches:
        if getattr(backbone.config, switch, False):
            return f"the model's config sets {switch}, and those outputs have the batch's shape. Set it to False."
    return None
