"""Putting vectors in front of each sequence of a stream."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from plait._core.arguments import require_one_of
from plait._core.errors import Error
from plait._core.padding import IGNORED
from plait._model.packs import bounds_arguments
from plait.ops._streams import (
    Stream,
    is_packed,
    require_no_images,
    require_own_labels,
    sequence_numbers,
    size_mask,
    starts_of,
    sum_into,
)

_FILLS = {"labels": IGNORED, "shift_labels": IGNORED}


def prepend(
    prefix: Tensor,
    sizes: Tensor,
    embeddings: Tensor,
    stream: Stream,
    *,
    padding_side: Literal["left", "right"] = "right",
) -> dict[str, Any]:
    """Return a model's inputs in which `sizes[i]` vectors of `prefix` stand right before sequence `i`.

        inputs = ops.prepend(vectors, sizes, model.get_input_embeddings()(batch["input_ids"]), batch.main)
        loss = model(**inputs).loss

    `inputs_embeds` replaces `input_ids`, and the stream's other keys grow to match. The targets stay the same: neither
    the prefix nor the token after it is one.

    Args:
        prefix: [sum of sizes, hidden], sequence by sequence.
        sizes: One for each sequence; 0 leaves it as it is.
        embeddings: [rows, width, hidden], of the stream's tokens.
        stream: Padded, or packed without a mask.
        padding_side: The stream's, which rows of equal length do not show. Prompts for `generate` are padded left.
    """
    require_one_of("padding_side", padding_side, ("left", "right"))
    require_no_images(stream, "prepend", "Put placeholders into the text, and fill them with ops.scatter_at")
    numbers, count = sequence_numbers(stream)
    _check(prefix, sizes, embeddings, stream, count, padding_side)
    real = numbers >= 0
    lengths = sum_into(torch.ones_like(numbers[real]), numbers[real], count)
    totals = sizes + lengths

    # Whichever the layout, the real tokens, read row by row, are the sequences end to end.
    owner = torch.repeat_interleave(totals)
    position = torch.arange(len(owner), device=owner.device) - starts_of(totals)[owner]
    if is_packed(stream):
        grown_mask, grown = _grow_pack(owner, totals)
    else:
        grown_mask = size_mask(totals).flip(1) if padding_side == "left" else size_mask(totals)
        grown = {"attention_mask": grown_mask.to(stream["attention_mask"].dtype)}
    in_prefix = grown_mask.masked_scatter(grown_mask, position < sizes[owner])
    in_text = grown_mask & ~in_prefix

    def moved(values: Tensor, fill: int = 0) -> Tensor:
        return values.new_full((*grown_mask.shape, *values.shape[2:]), fill).index_put((in_text,), values[real])

    for key, value in stream.items():
        if key in grown or key == "input_ids":
            continue
        by_token = isinstance(value, Tensor) and value.shape[:2] == real.shape and not key.startswith("decoder_")
        grown[key] = moved(value, _FILLS.get(key, 0)) if by_token else value
    if "decoder_input_ids" in stream and "labels" in stream:
        grown["labels"] = stream["labels"]
    elif "labels" in stream:
        grown["labels"][grown_mask.masked_scatter(grown_mask, position == sizes[owner])] = IGNORED
    if "position_ids" in stream:
        first = stream["position_ids"][real][:1].sum()  # RoBERTa counts from 2
        grown["position_ids"] = grown["position_ids"].masked_scatter(grown_mask, position + first)
    grown["inputs_embeds"] = moved(embeddings).index_put((in_prefix,), prefix.to(embeddings.dtype))
    return grown


def _grow_pack(owner: Tensor, totals: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Return the grown pack's mask, all true since a tail of padding is dropped, and the keys with its bounds."""
    bounds = torch.cat([totals.new_zeros(1), totals.cumsum(0)]).int()
    longest = int(totals.max()) if len(totals) else 0
    marks = {"seq_idx": owner[None].int(), **bounds_arguments(bounds, longest)}
    return torch.ones_like(owner[None], dtype=torch.bool), marks


def _check(prefix: Tensor, sizes: Tensor, embeddings: Tensor, stream: Stream, count: int, padding_side: str) -> None:
    if sizes.shape != (count,):
        raise Error(
            f"sizes must have one entry for each of the {count} sequences, not shape {list(sizes.shape)}. "
            "Give 0 for a sequence with no prefix."
        )
    expected = (int(sizes.sum()), embeddings.shape[-1])
    if prefix.shape != expected:
        raise Error(f"prefix must have shape {list(expected)}, the sum of sizes by hidden, not {list(prefix.shape)}.")
    require_own_labels(stream)
    if is_packed(stream):
        if "attention_mask" in stream:
            raise Error("prepend cannot grow the mask of a packed stream. Use layout='padded' or plain 'packed'.")
        return
    steps = stream["attention_mask"].long().diff(dim=1)
    other = "left" if padding_side == "right" else "right"
    step_at_other_side = 1 if other == "left" else -1  # from padding up to a token, or from a token down to padding
    if (steps == step_at_other_side).any():
        raise Error(f"The stream is padded on the {other}. Pass padding_side={other!r}.")
