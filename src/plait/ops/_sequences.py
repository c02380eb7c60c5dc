"""One result for each sequence of a stream, padded or packed."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from plait._core.arguments import require_one_of
from plait._core.errors import Error
from plait._core.padding import IGNORED
from plait.ops._streams import Stream, require_own_labels, sequence_numbers, starts_of, sum_into, widened


def pool(states: Tensor, stream: Stream, *, by: Literal["mean", "first", "last"] = "mean") -> Tensor:
    """Return [sequences, hidden] from per-token `states`: the mean of the real tokens, the first or the last.

    A sequence with no tokens gets zeros.
    """
    require_one_of("by", by, ("mean", "first", "last"))
    numbers, count = sequence_numbers(stream)
    _require_shape("states", states, numbers)
    cells = (numbers >= 0).flatten().nonzero()[:, 0]
    owners = numbers.flatten()[cells]
    lengths = owners.bincount(minlength=count)
    if by != "mean":
        chosen = (starts_of(lengths) if by == "first" else lengths.cumsum(0) - 1)[lengths > 0]
        return sum_into(states.flatten(0, 1).index_select(0, cells[chosen]), owners[chosen], count)
    sums = sum_into(widened(states.flatten(0, 1).index_select(0, cells)), owners, count)
    return (sums / lengths.clamp(min=1)[:, None]).to(states.dtype)


def sequence_scores(logits: Tensor, stream: Stream, *, length_penalty: float = 1.0) -> Tensor:
    """Return each sequence's log-probability over `count ** length_penalty`: 0 gives the sum, 1 the mean.

    The tokens that count are the stream's `shift_labels` or `labels`, or with neither all but the first. Labels are
    shifted here, unless they stand beside `decoder_input_ids`. A sequence in which none counts scores 0.
    """
    targets, numbers, count = _targets(stream)
    _require_shape("logits", logits, targets)
    cells = (targets != IGNORED).flatten().nonzero()[:, 0]
    owners = numbers.flatten()[cells]
    chosen = widened(logits.flatten(0, 1).index_select(0, cells))
    sums = sum_into(-cross_entropy(chosen, targets.flatten()[cells], reduction="none"), owners, count)
    return sums / owners.bincount(minlength=count).clamp(min=1).to(sums.dtype) ** length_penalty


def _targets(stream: Stream) -> tuple[Tensor, Tensor, int]:
    """Return the token that each position predicts, or -100, and what `sequence_numbers` gives for them."""
    if "decoder_input_ids" in stream and "labels" in stream:
        return stream["labels"], *sequence_numbers({"attention_mask": stream["labels"] != IGNORED})
    numbers, count = sequence_numbers(stream)
    if "shift_labels" in stream:
        return stream["shift_labels"].where(numbers >= 0, IGNORED), numbers, count
    require_own_labels(stream)
    tokens = stream["labels" if "labels" in stream else "input_ids"]
    if "input_ids" in stream and ((tokens != IGNORED) & (tokens != stream["input_ids"]) & (numbers >= 0)).any():
        raise Error(
            "The labels are not the inputs' own tokens, so they may be a decoder's or a masked model's. Name labels "
            "that line up with the logits shift_labels, or add the decoder_input_ids that they belong to."
        )
    targets = torch.full_like(tokens, IGNORED)
    continues = (numbers[:, :-1] == numbers[:, 1:]) & (numbers[:, 1:] >= 0)
    targets[:, :-1] = tokens[:, 1:].where(continues, IGNORED)
    return targets, numbers, count


def _require_shape(name: str, values: Tensor, cells: Tensor) -> None:
    if values.ndim != 3 or values.shape[:2] != cells.shape:
        rows, width = cells.shape
        raise Error(f"{name} must have shape [{rows}, {width}, size], as the stream does, not {list(values.shape)}.")
