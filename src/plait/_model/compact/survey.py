"""The facts about a stack's modules that may change from one call to the next."""

from __future__ import annotations

import re
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as all_modules
from torch.nn.modules.dropout import _DropoutNd

from plait._model.anatomy import is_sharded

_RATE_OF_NOISE = re.compile("drop(?<!layerdrop)|noise|jitter")  # a dropped layer is dropped for all rows alike
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_HARMLESS_NAMES = ("make_inputs_require_grad", "cast_outputs_to_original_dtype")
_HARMLESS_HOOKS = ("plait.", "torch.", "deepspeed.", "transformers.utils.", "trl.models.activation_offloading")


class Survey:
    """`kinds` leaves out torch's own wrappers for sharding, checkpointing and compiling, which change no result."""

    def __init__(self, stack: Module) -> None:
        self._modules = list(stack.modules())
        self._classes = list(map(type, self._modules))
        wrappers = ("torch.distributed", "torch._dynamo")
        self.kinds = frozenset(_name(kind) for kind in set(self._classes) if not kind.__module__.startswith(wrappers))
        self.kinds |= {name for module in self._modules[1:] if (name := _patch_of(module))}
        self._rates = [
            (module, name)
            for module in self._modules
            for name, value in vars(module).items()
            if isinstance(value, float) and (_RATE_OF_NOISE.search(name) or isinstance(module, _DropoutNd))
        ]
        self._sizes = self._attribute_counts()
        self.is_sharded = is_sharded(stack)

    def updated(self, stack: Module) -> Survey:
        modules = list(stack.modules())
        is_same = modules == self._modules and self._classes == list(map(type, modules))
        return self if is_same and self._sizes == self._attribute_counts() else Survey(stack)

    def has_active_dropout(self) -> bool:
        return any(module.training and getattr(module, name) for module, name in self._rates)

    @property
    def has_hooks(self) -> bool:
        """A hook may steer a row's last token, scale noise by the width, or give each row its own adapter."""
        tables = [getattr(module, name) for module in self._modules[1:] for name in _HOOK_TABLES]
        tables += [getattr(all_modules, f"_global{name}") for name in _HOOK_TABLES]
        return not all(_is_harmless(hook) for table in tables for hook in table.values())

    def _attribute_counts(self) -> list[int]:
        return [len(vars(module)) for module in self._modules]


def _is_harmless(hook: Any) -> bool:
    """These shard, offload, record a layer's outputs, or make the embeddings require gradients or another type."""
    function = getattr(hook, "func", hook)
    name, module = (str(getattr(function, key, "")) for key in ("__name__", "__module__"))
    return module.startswith(_HARMLESS_HOOKS) or name.startswith(_HARMLESS_NAMES)


def _patch_of(module: Module) -> str | None:
    """The name of a function that someone has put in the place of the module's `forward`."""
    forward = vars(module).get("forward")
    function = getattr(forward, "func", forward)
    origin = str(getattr(function, "__module__", ""))
    if (
        forward is None
        or origin.startswith(("plait.", "torch."))
        or type(module).__module__.startswith("torch._dynamo")
    ):
        return None
    return f"{origin}.{getattr(function, '__qualname__', '')}"


def _name(kind: type) -> str:
    """Unlike a class that was made at run time, its name can be pickled."""
    return f"{kind.__module__}.{kind.__qualname__}"
