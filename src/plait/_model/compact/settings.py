"""The setting that a trial holds for. A call in another setting has the backbone tried again."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch.nn.modules.dropout import _DropoutNd

from plait._model.anatomy import attention_of
from plait._model.compact.calls import Backbone, options_in
from plait._model.ranks import is_sharded

_SWITCHES_IN_CONFIG = ("output_hidden_states", "output_router_logits")
_OFF_IN_TRIALS = ("use_cache", "output_attentions")
_NOISE_RATE = re.compile("drop(?<!layerdrop)|noise|jitter")  # a dropped layer is dropped for all rows alike
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# These hooks shard, offload, record a layer's outputs, or make the embeddings require gradients or change their type.
_HARMLESS_HOOK_MODULES = ("plait.", "torch.", "deepspeed.", "transformers.utils.", "trl.models.activation_offloading")
_HARMLESS_HOOK_NAMES = ("make_inputs_require_grad", "cast_outputs_to_original_dtype")


class Computation(NamedTuple):
    """What a call computes. A route that is not exact for it is not exact anywhere, though rounding may hide that."""

    switches: tuple[tuple[str, bool | str], ...]
    from_embeddings: bool
    code: frozenset[str]
    attention: str | None
    is_causal: bool | None


class TrialSetting(NamedTuple):
    """A computation, and where and in which types it runs."""

    computation: Computation
    device: torch.device
    weight_dtype: torch.dtype
    autocast_dtype: torch.dtype
    is_sharded: bool
    has_gradients: bool


def setting_of(
    backbone: Backbone, scan: ModuleScan, arguments: Mapping[str, Any], device: torch.device
) -> TrialSetting:
    config = backbone.config
    defaults = {name: getattr(config, name, False) for name in _SWITCHES_IN_CONFIG}
    options = defaults | options_in(arguments)
    left_off = [name for name, default in defaults.items() if not default and not options[name]]
    switches = sorted(
        (name, value)
        for name, value in options.items()
        if isinstance(value, bool | str) and name not in (*_OFF_IN_TRIALS, *left_off)
    )
    # With other tensors, embeddings go through unchanged. Gemma 4 would look those of a trial up in its vocabulary.
    has_other_tensors = any(isinstance(each, torch.Tensor) for each in options.values())
    from_embeddings = "inputs_embeds" in arguments and not has_other_tensors
    is_causal = getattr(config, "is_causal", None)
    empty = torch.empty(0, 0, dtype=torch.float32, device=device)
    return TrialSetting(
        Computation(tuple(switches), from_embeddings, scan.code, attention_of(config), is_causal),
        device,
        weight_dtype=next(backbone.module.parameters()).dtype,
        autocast_dtype=(empty @ empty).dtype,
        is_sharded=scan.is_sharded,
        # A trial's backward pass would end a sharded model's step.
        has_gradients=torch.is_grad_enabled() and not scan.is_sharded,
    )


class ModuleScan:
    """The facts about a backbone's modules that may change from one call to the next.

    Attributes:
        code: The names of the modules' classes, and of any functions that were patched in as a `forward`. They leave
            out torch's wrappers for sharding, checkpointing and compiling, which change no result.
    """

    def __init__(self, backbone: Module) -> None:
        self._modules = list(backbone.modules())
        self._outline = _outline(self._modules)
        self.is_sharded = is_sharded(backbone)
        classes = {type(module) for module in self._modules}
        names = {f"{kind.__module__}.{kind.__qualname__}" for kind in classes}  # not every class can be pickled
        self.code = frozenset(name for name in names if not name.startswith(("torch.distributed", "torch._dynamo")))
        self.code |= {name for module in self._modules[1:] if (name := _patch_of(module))}
        self._noise_rates = [
            (module, name)
            for module in self._modules
            for name, value in vars(module).items()
            if isinstance(value, float) and (_NOISE_RATE.search(name) or isinstance(module, _DropoutNd))
        ]

    def updated(self, backbone: Module) -> ModuleScan:
        """Return this scan, or a new one if a module was replaced, or changed its class or its number of attributes."""
        modules = list(backbone.modules())
        return self if modules == self._modules and _outline(modules) == self._outline else ModuleScan(backbone)

    def has_dropout(self) -> bool:
        """Tell whether there would be dropout in training mode."""
        return any(getattr(module, name) for module, name in self._noise_rates)

    def has_active_dropout(self) -> bool:
        return any(module.training and getattr(module, name) for module, name in self._noise_rates)

    def has_hooks(self) -> bool:
        """Tell whether a hook may need the batch's shape, as to steer a row's last token or to scale noise by width."""
        tables = [getattr(module, name) for module in self._modules[1:] for name in _HOOK_TABLES]
        tables += [getattr(torch_module, f"_global{name}") for name in _HOOK_TABLES]
        return not all(_is_harmless(hook) for table in tables for hook in table.values())


def _outline(modules: list[Module]) -> tuple[list[type], list[int]]:
    return list(map(type, modules)), [len(vars(module)) for module in modules]


def _is_harmless(hook: Any) -> bool:
    origin, function = _origin_of(hook)
    name = str(getattr(function, "__name__", ""))
    return origin.startswith(_HARMLESS_HOOK_MODULES) or name.startswith(_HARMLESS_HOOK_NAMES)


def _patch_of(module: Module) -> str | None:
    """Return the name of a function that someone has patched in as the module's `forward`."""
    forward = vars(module).get("forward")
    if forward is None or type(module).__module__.startswith("torch._dynamo"):
        return None
    origin, function = _origin_of(forward)
    return None if origin.startswith(("plait.", "torch.")) else f"{origin}.{getattr(function, '__qualname__', '')}"


def _origin_of(callback: Any) -> tuple[str, Any]:
    """Return the name of the module that defines a callback, and the function itself, from under any `partial`."""
    function = getattr(callback, "func", callback)
    return str(getattr(function, "__module__", "")), function
