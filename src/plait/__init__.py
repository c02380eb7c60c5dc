"""Raw text records in, exact and reproducible batches out.

spec = plait.recipes.retrieval("intfloat/e5-small-v2", group_size=8)
data = plait.prepare("train.jsonl", spec)
for batch in plait.Loader(data, batch_size=16):
    ...
"""

import importlib
from typing import TYPE_CHECKING, Any

from plait import adapters, recipes
from plait._core.errors import Error, RecordError, SpecError, StoreError
from plait._core.ragged import Ragged
from plait._data.dataset import Dataset, Summary, concat
from plait._data.load import load
from plait._data.mix import Mix, mix
from plait._data.prepare import prepare
from plait._data.streaming import StreamingDataset
from plait._encoding.fields import (
    Answer,
    Array,
    Chat,
    Field,
    Group,
    Image,
    Masking,
    Positions,
    Tags,
    Take,
    Text,
    Tokens,
    Value,
)
from plait._encoding.layouts import Packed
from plait._encoding.spec import Batch, Spec
from plait._encoding.text.slot import Chunks, Slot
from plait._input.adapters.judgments import judged_queries
from plait._input.images import StoredImage
from plait._input.reading import Source
from plait._loading.loader import Loader, Outputs, collect, micro_batches
from plait._model.check_packing import PackingCheck, check_packing
from plait._model.compact import Savings, compact, savings
from plait._report import Report, inspect

if TYPE_CHECKING:
    from plait import compat, integrations, ops  # noqa: F401

__version__ = "0.2.0"

__all__ = [
    "Answer",
    "Array",
    "Batch",
    "Chat",
    "Chunks",
    "Dataset",
    "Error",
    "Field",
    "Group",
    "Image",
    "Loader",
    "Masking",
    "Mix",
    "Outputs",
    "Packed",
    "PackingCheck",
    "Positions",
    "Ragged",
    "RecordError",
    "Report",
    "Savings",
    "Slot",
    "Source",
    "Spec",
    "SpecError",
    "StoreError",
    "StoredImage",
    "StreamingDataset",
    "Summary",
    "Tags",
    "Take",
    "Text",
    "Tokens",
    "Value",
    "adapters",
    "check_packing",
    "collect",
    "compact",
    "concat",
    "inspect",
    "judged_queries",
    "load",
    "micro_batches",
    "mix",
    "prepare",
    "recipes",
    "savings",
]


def __getattr__(name: str) -> Any:
    """What needs torch or transformers loads on first use."""
    if name in ("compat", "integrations", "ops"):
        return importlib.import_module(f"plait.{name}")
    raise AttributeError(f"module 'plait' has no attribute {name!r}")
