"""Where a stream's sequences lie, whichever its layout, and reading and writing at positions in it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait._model.images import has_images

Stream = Mapping[str, Any]


def is_packed(stream: Stream) -> bool:
    return "cu_seq_lens_q" in stream


def require_no_images(stream: Stream, operation: str, cure: str) -> None:
    """Refuse a stream with images, whose tensors have no entry for each row, though their sizes may agree by chance."""
    if "input_ids" in stream and has_images(stream):
        raise Error(f"{operation} cannot tell which of the stream's images belong to which row. {cure}.")


def sequence_numbers(stream: Stream) -> tuple[Tensor, int]:
    """Return the number of each token's sequence, or -1 on padding, and how many sequences there are."""
    if is_packed(stream):
        numbers = stream["seq_idx"].long()
        return numbers, int(numbers.max()) + 1 if numbers.numel() else 0
    mask = stream["attention_mask"]
    return torch.arange(len(mask), device=mask.device)[:, None].where(mask.bool(), -1), len(mask)


def require_own_labels(stream: Stream) -> None:
    """Refuse labels of another shape than the stream, unless `decoder_input_ids` show them to be a decoder's."""
    cells = stream["seq_idx" if "seq_idx" in stream else "attention_mask"]
    if "labels" in stream and "decoder_input_ids" not in stream and stream["labels"].shape != cells.shape:
        raise Error(
            f"labels have shape {list(stream['labels'].shape)}, but the stream {list(cells.shape)}. For an "
            "encoder-decoder, add decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels) to it."
        )


def starts_of(sizes: Tensor) -> Tensor:
    """Return where each run starts: sizes [2, 0, 1] give [0, 2, 2]."""
    return sizes.cumsum(0) - sizes


def size_mask(sizes: Tensor) -> Tensor:
    """Return a padding mask: sizes [2, 0, 1] give [[True, True], [False, False], [True, False]]."""
    width = int(sizes.max()) if len(sizes) else 0
    return torch.arange(width, device=sizes.device) < sizes[:, None]


def sum_into(values: Tensor, owners: Tensor, count: int) -> Tensor:
    """Return `count` sums, where sum `k` has the values whose owner is `k`."""
    return values.new_zeros(count, *values.shape[1:]).index_add(0, owners, values)


def widened(values: Tensor) -> Tensor:
    """Return the values in float32 at least, as long sums lose too much in half precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def gather_at(values: Tensor, positions: Mapping[str, Tensor]) -> Tensor:
    """Return the entries [P, ...] of per-token `values` [rows, width, ...] at `positions`, padded or packed."""
    return values[positions["row"], positions["col"]]


def scatter_at(values: Tensor, positions: Mapping[str, Tensor], vectors: Tensor) -> Tensor:
    """Return a copy of per-token `values` [rows, width, ...] with `vectors` [P, ...] at `positions`, in order.

        vectors = ops.gather_at(encoder_states, batch["chunks"]["selected"])
        inputs_embeds = ops.scatter_at(embeddings, batch["placeholders"], vectors)

    The counts must agree, since one vector too few would give every later row another record's vectors.
    """
    expected = (len(positions["row"]), *values.shape[2:])
    if vectors.shape != expected:
        raise Error(
            f"vectors must have shape {list(expected)}, one for each position, not {list(vectors.shape)}. "
            "Gather them at the same batch's selected positions, and project them to the size of values."
        )
    return values.index_put((positions["row"], positions["col"]), vectors.to(values.dtype))
