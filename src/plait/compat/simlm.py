"""SimLM's collator: each query with its group of passages and their teacher scores."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from transformers import BatchEncoding, DataCollatorWithPadding

from plait._core.errors import Error
from plait.compat._rows import Features, column, optional_column, require_equal, require_features
from plait.compat._stream import convert, pad_stream, require_within

__all__ = ["BiencoderCollator"]


@dataclass
class BiencoderCollator(DataCollatorWithPadding):  # type: ignore[misc]
    """Pads the `q_*` keys of B features to [B, Q] and their `d_*` keys, G passages each, to [B * G, D].

    It takes the arguments of `DataCollatorWithPadding`. `labels` is B zeros, and `kd_labels`, if given, is [B, G].
    """

    def __call__(self, features: Features) -> BatchEncoding:
        require_features(features)
        group_sizes = _group_sizes(features)
        passages = {}
        for key, groups in _columns(features, "d_").items():
            require_equal(f"rows of d_{key}", list(map(len, groups)), "passages", group_sizes)
            passages[key] = list(chain.from_iterable(groups))

        batch = self._pad(_columns(features, "q_"), "q_") | self._pad(passages, "d_")
        batch["labels"] = convert("labels", np.zeros(len(features), np.int64), self.return_tensors)
        if (scores := optional_column(features, "kd_labels")) is not None:
            require_equal("kd_labels", list(map(len, scores)), "passages", group_sizes)
            batch["kd_labels"] = convert("kd_labels", np.array(scores, np.float32), self.return_tensors)
        return BatchEncoding(batch)

    def _pad(self, columns: dict[str, list[Any]], prefix: str) -> dict[str, Any]:
        if self.max_length is not None and "input_ids" in columns:
            require_within(f"{prefix}input_ids", max(map(len, columns["input_ids"])), self.max_length)
        return pad_stream(
            self.tokenizer,
            columns,
            prefix,
            padding=self.padding,
            max_length=self.max_length,
            pad_to_multiple_of=self.pad_to_multiple_of,
            return_tensors=self.return_tensors,
        )


def _columns(features: Features, prefix: str) -> dict[str, list[Any]]:
    keys = dict.fromkeys(chain.from_iterable(features))
    return {key.removeprefix(prefix): column(features, key) for key in keys if key.startswith(prefix)}


def _group_sizes(features: Features) -> list[int]:
    """Return each query's number of passages. They must be equal, as the model finds query i's at row i * G."""
    sizes = list(map(len, column(features, "d_input_ids")))
    if min(sizes) != max(sizes) or not sizes[0]:
        raise Error(
            f"Every query needs the same number of passages, at least one, but this batch has {min(sizes)} to "
            f"{max(sizes)}. Even out the groups, or use plait.recipes.retrieval, whose groups may differ."
        )
    return sizes
