"""Drop-in replacements for the batching code of five published systems: the same calls, the same batches."""

from importlib import import_module
from types import ModuleType

__all__ = ["brio", "coencoder", "extensible", "ofa", "simlm"]


def __getattr__(name: str) -> ModuleType:
    # Each system loads torch or transformers, so none is imported until it is asked for.
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
