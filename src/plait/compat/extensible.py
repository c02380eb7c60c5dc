"""Extensible Tokenization's collator: a prompt with placeholders, and the chunks whose states will fill them."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np
import torch

from plait._core.arguments import require_one_of
from plait._core.errors import Error, show
from plait._core.padding import length_mask, padded_width
from plait._core.ragged import Array, Ragged, owners
from plait.compat._rows import Features, column, optional_column, pad_to_width, ragged, require_equal, require_features

__all__ = [
    "SuperTokenCollator",
    "get_attention_mask_from_nested_lists",
    "get_max_length_in_nested_lists",
    "pad_nested_lists",
]


@dataclass
class SuperTokenCollator:
    """Pads the prompts on the left, moving their placeholders along, and all their chunks on the right.

    A feature has `input_ids`, `placeholder_indices`, `super_input_ids` (its chunks), `super_token_indices` (the
    positions selected in each chunk) and, optionally, `labels`. A chunk with no selection is left out.
    With `position_ids=True` the batch also counts each prompt's positions from its first real token.
    """

    pad_token_id: int
    attention_pad_value: int = 0
    label_pad_value: int = -100
    _: KW_ONLY
    position_ids: bool = False

    def __call__(self, features: Features) -> dict[str, Any]:
        require_features(features)
        prompts = ragged("input_ids", column(features, "input_ids"))
        placeholders = ragged("placeholder_indices", column(features, "placeholder_indices"))
        _require_inside("placeholder_indices", placeholders, "prompt", prompts.lengths)
        chunks, selections = _selected_chunks(features, placeholders.lengths)

        width = padded_width(prompts.lengths)
        shifts = width - prompts.lengths
        moved = (placeholders.values + shifts.repeat(placeholders.lengths)).tolist()
        input_ids, attention_mask = self._pad(prompts, left=True)
        super_input_ids, super_attention_mask = self._pad(chunks, left=False)
        batch = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "super_input_ids": super_input_ids,
            "super_attention_mask": super_attention_mask,
            "placeholder_indices": [moved[start:stop] for start, stop in pairwise(placeholders.offsets.tolist())],
            "super_token_indices": selections,
            "labels": None,
        }
        if (rows := optional_column(features, "labels")) is not None:
            labels = ragged("labels", rows)
            require_equal("labels", labels.lengths, "input_ids", prompts.lengths)
            batch["labels"] = torch.from_numpy(pad_to_width(labels, width, self.label_pad_value, left=True))
        if self.position_ids:
            batch["position_ids"] = torch.from_numpy(np.maximum(np.arange(width) - shifts[:, None], 0))
        return batch

    def _pad(self, rows: Ragged, *, left: bool) -> tuple[torch.Tensor, torch.Tensor]:
        width = padded_width(rows.lengths)
        mask = length_mask(rows.lengths, width, left=left)
        if self.attention_pad_value:
            mask = np.where(mask, 1, self.attention_pad_value)
        return torch.from_numpy(pad_to_width(rows, width, self.pad_token_id, left=left)), torch.from_numpy(mask)


def _selected_chunks(features: Features, placeholder_counts: Array) -> tuple[Ragged, list[list[int]]]:
    """Return the chunks that have selected positions, and the positions. A record needs one for each placeholder."""
    chunks, selections = column(features, "super_input_ids"), column(features, "super_token_indices")
    require_equal("chunks", list(map(len, chunks)), "lists of super_token_indices", list(map(len, selections)))
    selected = [sum(map(len, record)) for record in selections]
    require_equal("placeholder_indices", placeholder_counts, "super_token_indices", selected)

    chunks, selections = list(chain.from_iterable(chunks)), list(chain.from_iterable(selections))
    _require_inside("super_token_indices", ragged("super_token_indices", selections), "chunk", list(map(len, chunks)))
    used = list(map(len, selections))
    return ragged("super_input_ids", list(compress(chunks, used))), list(compress(selections, used))


def _require_inside(name: str, indices: Ragged, noun: str, lengths: Array | list[int]) -> None:
    outside = (indices.values < 0) | (indices.values >= np.repeat(lengths, indices.lengths))
    if outside.any():
        first = outside.argmax()
        row = owners(indices.lengths)[first]
        raise Error(
            f"{name} has {indices.values[first]}, outside {noun} {row} of the batch, which has {lengths[row]} tokens. "
            f"Count from 0, within the {noun} and before padding."
        )


def get_max_length_in_nested_lists(lst: list[Any]) -> int:
    """Return the length of the longest innermost list: [[[1], [2, 3]], [[4]]] gives 2."""
    return max(map(get_max_length_in_nested_lists, lst)) if _is_nested(lst) else len(lst)


def get_attention_mask_from_nested_lists(lst: list[Any]) -> list[Any]:
    """Return ones in the same shape: [[7], [8, 9]] gives [[1], [1, 1]]."""
    return list(map(get_attention_mask_from_nested_lists, lst)) if _is_nested(lst) else [1] * len(lst)


def pad_nested_lists(lst: list[Any], max_length: int, padding_value: Any, padding_side: str = "right") -> list[Any]:
    """Return a copy with each innermost list padded to `max_length`: [[7], [8, 9]] gives [[7, 0], [8, 9]]."""
    require_one_of("padding_side", padding_side, ("left", "right"))
    if _is_nested(lst):
        return [pad_nested_lists(inner, max_length, padding_value, padding_side) for inner in lst]
    filling = [padding_value] * (max_length - len(lst))
    return lst + filling if padding_side == "right" else filling + lst


def _is_nested(lst: list[Any]) -> bool:
    if not isinstance(lst, list):
        raise Error(f"lst must be a list, or lists within lists, not {show(lst)}.")
    return bool(lst) and isinstance(lst[0], list)
