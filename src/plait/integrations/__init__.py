"""plait's batches inside other libraries' trainers. Each is imported on first use, as it needs its library.

- `_trainer` has `Trainer`, for transformers.
- `_to_datasets` has `to_datasets`, for TRL and other trainers that take a `datasets.Dataset`.
- `sentence_transformers` serves that library's trainers.
- `_tokenizers` compares a spec's tokenizer with a model's.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.integrations._to_datasets import to_datasets
    from plait.integrations._trainer import Trainer

__all__ = ["Trainer", "to_datasets"]


def __getattr__(name: str) -> Any:
    if name == "Trainer":
        return importlib.import_module(f"{__name__}._trainer").Trainer
    if name == "to_datasets":
        return importlib.import_module(f"{__name__}._to_datasets").to_datasets
    if name == "sentence_transformers":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
