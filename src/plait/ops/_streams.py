"""Where a stream's sequences lie, whichever its layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error

Stream = Mapping[str, Any]


def is_packed(stream: Stream) -> bool:
    return "cu_seq_lens_q" in stream


def sequence_numbers(stream: Stream) -> tuple[Tensor, int]:
    """The number of the sequence that each token belongs to, -1 on padding, and how many sequences there are."""
    if is_packed(stream):
        numbers = stream["seq_idx"].long()
        return numbers, int(numbers.max()) + 1 if numbers.numel() else 0
    mask = stream["attention_mask"]
    return torch.arange(len(mask), device=mask.device)[:, None].where(mask.bool(), -1), len(mask)


def require_own_labels(stream: Stream) -> None:
    """Only `decoder_input_ids` show that labels are a decoder's, since a target may be as wide as its source."""
    cells = stream["seq_idx" if "seq_idx" in stream else "attention_mask"]
    if "labels" in stream and "decoder_input_ids" not in stream and stream["labels"].shape != cells.shape:
        raise Error(
            f"labels have shape {list(stream['labels'].shape)}, but the stream {list(cells.shape)}. For an "
            "encoder-decoder, add decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels) to it."
        )


def starts_of(sizes: Tensor) -> Tensor:
    """[2, 0, 1] gives [0, 2, 2]."""
    return sizes.cumsum(0) - sizes


def size_mask(sizes: Tensor) -> Tensor:
    """[2, 0, 1] gives [[True, True], [False, False], [True, False]]."""
    width = int(sizes.max()) if len(sizes) else 0
    return torch.arange(width, device=sizes.device) < sizes[:, None]


def sum_into(values: Tensor, owners: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add(0, owners, values)


def widened(values: Tensor) -> Tensor:
    """At least float32, as long sums lose too much in half precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
