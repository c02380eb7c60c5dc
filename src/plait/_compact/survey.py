"""The facts about a stack's modules that may change from one call to the next."""

from __future__ import annotations

import re

from torch.nn import Module
from torch.nn.modules.dropout import _DropoutNd

_RATE_OF_NOISE = re.compile("drop(?<!layerdrop)|noise|jitter")  # a dropped layer is dropped for all rows alike
_SHARDED = ("FSDP", "FullySharded")


class Survey:
    """`kinds` leaves out torch's own wrappers for sharding and checkpointing, which change no result."""

    def __init__(self, stack: Module) -> None:
        self._modules = list(stack.modules())
        self._classes = list(map(type, self._modules))
        self.kinds = {_name(kind) for kind in set(self._classes) if not kind.__module__.startswith("torch.distributed")}
        self._rates = [
            (module, name)
            for module in self._modules
            for name, value in vars(module).items()
            if isinstance(value, float) and (_RATE_OF_NOISE.search(name) or isinstance(module, _DropoutNd))
        ]
        self._sizes = self._attribute_counts()

    def updated(self, stack: Module) -> Survey:
        modules = list(stack.modules())
        is_same = modules == self._modules and self._classes == list(map(type, modules))
        return self if is_same and self._sizes == self._attribute_counts() else Survey(stack)

    def has_active_dropout(self) -> bool:
        return any(module.training and getattr(module, name) for module, name in self._rates)

    @property
    def is_sharded(self) -> bool:
        by_deepspeed = hasattr(next(self._modules[0].parameters()), "ds_id")
        return by_deepspeed or any(kind.__name__.startswith(_SHARDED) for kind in self._classes)

    @property
    def has_row_hooks(self) -> bool:
        """PEFT hands a layer each row's adapter, task or offset by a hook, which lasts for one call."""
        hooks = (hook for module in self._modules for hook in module._forward_pre_hooks.values())
        return any(str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("peft.") for hook in hooks)

    def _attribute_counts(self) -> list[int]:
        return [len(vars(module)) for module in self._modules]


def _name(kind: type) -> str:
    """Unlike a class that was made at run time, its name can be pickled."""
    return f"{kind.__module__}.{kind.__qualname__}"
