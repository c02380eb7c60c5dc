"""What a transformers model consists of.

A backbone is an innermost transformers model that reads tokens: `LlamaModel`, `BertModel`, or T5's encoder and its
decoder. A head is any transformers model around a backbone, such as `LlamaForCausalLM`. A multimodal backbone, such as
`Gemma3Model`, has no head either: it embeds the tokens and the images, and hands them to its text backbone.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import OptimizedModule
from torch.nn import Module
from transformers import PretrainedConfig, PreTrainedModel

from plait._core.padding import IGNORED

PARALLEL_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine"}
_PARAMETERS: dict[Callable[..., Any], dict[str, inspect.Parameter]] = {}  # torch.compile warns of `functools.cache`


def transformers_models(model: Module) -> dict[str, Any]:
    """Return the transformers models in `model` by their names, outermost first."""
    return {name: module for name, module in model.named_modules() if isinstance(module, PreTrainedModel)}


def backbones_of(model: Module) -> dict[str, Any]:
    """Return the text backbones in `model` by their names."""
    models = transformers_models(model)
    return {
        name: module
        for name, module in models.items()
        if "input_ids" in parameters_of(module) and not any(is_within(other, name) for other in models)
    }


def multimodal_backbones_of(model: Module) -> dict[str, Any]:
    """Return the multimodal backbones in `model`, each by the name of its text backbone."""
    found = {}
    for name in backbones_of(model):
        outer, _, attribute = name.rpartition(".")
        module: Any = model.get_submodule(outer)
        is_headless = isinstance(module, PreTrainedModel) and module.base_model is module and not module.can_generate()
        # CLIP has a `text_model` too, but takes no embeddings, since it puts no images among them.
        fuses = attribute == "language_model" or (
            attribute == "text_model" and "inputs_embeds" in parameters_of(module)
        )
        if fuses and is_headless and not module.config.is_encoder_decoder:
            found[name] = module
    return found


def towers_of(multimodal: Module) -> list[Any]:
    """Return the vision towers of a multimodal backbone: the outermost models in it that read images and no tokens."""
    readers = {
        name: module
        for name, module in transformers_models(multimodal).items()
        if parameters_of(module).keys() & {"pixel_values", "grid_thw"} and "input_ids" not in parameters_of(module)
    }
    return [module for name, module in readers.items() if not any(is_within(name, other) for other in readers)]


def is_within(name: str, outer: str) -> bool:
    """Tell whether one module's name lies under another's, as "model.norm" does under "model" and under ""."""
    return name != outer and (not outer or name.startswith(f"{outer}."))


def parameters_of(module: Module) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the `forward` of the module's class, without `self`."""
    method = type(module).forward
    if method not in _PARAMETERS:
        _PARAMETERS[method] = dict(list(inspect.signature(method).parameters.items())[1:])
    return _PARAMETERS[method]


def input_device(model: Module) -> torch.device:
    """Return the device for the model's inputs. An offloaded model has no device, and moves its inputs itself."""
    device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device


def unwrapped(model: Any) -> Any:
    """Return the transformers model under wrappers that leave its outputs alone, such as DDP and PEFT, or None."""
    while isinstance(model, Module) and not isinstance(model, PreTrainedModel):
        wrapper: Any = model
        if is_peft(wrapper):
            model = wrapper.get_base_model()
        elif _class_names(wrapper) & PARALLEL_WRAPPERS:
            model = wrapper.module
        else:
            return None
    return model if isinstance(model, PreTrainedModel) else None


def uncompiled(model: Module) -> Module:
    """Return the module that `torch.compile` has wrapped, or else `model` itself."""
    return model._orig_mod if isinstance(model, OptimizedModule) else model  # noqa: SLF001


def is_compiled(model: Module) -> bool:
    """Tell whether the model is compiled as a whole, and not only in some of its layers."""
    return isinstance(model, OptimizedModule) or model._compiled_call_impl is not None  # noqa: SLF001


def is_peft(module: Module) -> bool:
    return "PeftModel" in _class_names(module)


def is_stock(model: Any) -> bool:
    """Tell whether the model's `forward` is that of transformers, or of code that came with the weights."""
    return str(type(model).forward.__module__).startswith(("transformers.", "transformers_modules."))


def is_for_task(head: Module, task: str) -> bool:
    """Tell whether the name of the head's class, or of a base class, holds a task such as "MaskedLM"."""
    return any(task in name for name in _class_names(head))


def _class_names(module: Module) -> set[str]:
    return {kind.__name__ for kind in type(module).__mro__}


def is_masked_lm(head: Any) -> bool:
    is_masked_xlm = getattr(head.config, "causal", None) is False and head.can_generate()  # one class does both jobs
    return is_masked_xlm or is_for_task(head, "MaskedLM")


def predicts_next(head: Any) -> bool:
    """Tell whether the head predicts each label from the position before it."""
    return head.can_generate() and not (head.config.is_encoder_decoder or is_masked_lm(head))


def labels_read_padding(head: Any, arguments: Mapping[str, Any]) -> bool:
    """Tell whether the head's own loss may read an output at padding, as for the first label of a left-padded row."""
    mask = arguments.get("decoder_attention_mask" if head.config.is_encoder_decoder else "attention_mask")
    is_shifted = arguments.get("shift_labels") is not None
    labels = arguments.get("shift_labels" if is_shifted else "labels")
    if not (isinstance(mask, Tensor) and isinstance(labels, Tensor)) or labels.shape != mask.shape:
        return False
    masked = mask.to(labels.device) == 0
    if predicts_next(head) and not is_shifted:  # the label's own position counts too, as a few such heads do not shift
        masked[:, 1:] |= masked[:, :-1].clone()
    return bool(((labels != IGNORED) & masked).any())


def attention_of(config: Any) -> str | None:
    """Return the attention implementation, such as "sdpa". Only a config that is not transformers' may lack it."""
    if isinstance(config, PretrainedConfig) or hasattr(config, "_attn_implementation"):
        return config._attn_implementation  # noqa: SLF001
    return None


def has_flash_attention(config: Any) -> bool:
    return "flash" in str(attention_of(config))


def sliding_reach(config: Any) -> int | None:
    """Return how many tokens away a token can see in the model's sliding-window layers, or None if it has none."""
    layers = getattr(config, "layer_types", None)
    if layers and "sliding_attention" not in layers:
        return None
    if window := getattr(config, "local_attention", None):
        return int(window) // 2
    window = getattr(config, "sliding_window", None)
    return window - 1 if isinstance(window, int) and window > 1 else None
