"""Running padded rows in a few buckets of similar length: choosing the buckets, and joining their results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._core.buckets import call_cost, cheapest_widths, least_padding_widths
from plait._core.errors import Error, show
from plait._core.ragged import Array
from plait._core.trees import zip_leaves
from plait._model.ranks import max_over_ranks

_CALLS_WITH_RANKS = 6  # ranks could agree on a better number only by talking, and a lone caller would wait for ever
_CURE = "Return tensors with one entry a row or a token, and reduce them afterwards"


class LengthBucket(NamedTuple):
    """The rows of one call. A dummy bucket borrows a row, and its results are dropped."""

    rows: Array
    width: int
    is_dummy: bool = False


class BucketLimits(NamedTuple):
    """What decides the buckets. `with_ranks`, every rank must make as many calls as the others."""

    device: torch.device
    calls: int | None = None
    max_tokens: int | None = None
    multiple: int = 1
    with_ranks: bool = False


class PaddedInputs(NamedTuple):
    """A function's tensor arguments: those with an entry for each token, and those with one for each row.

    Attributes:
        representatives: For each row, the row whose result it gets. That is the row itself or an equal one.
        left: Whether the padding is on the left.
    """

    by_token: Mapping[str, Tensor]
    by_row: Mapping[str, Tensor]
    representatives: Array
    width: int
    left: bool


def into_buckets(rows: Array, lengths: Array, widths: Sequence[int]) -> list[LengthBucket]:
    """Put each row into the narrowest bucket that holds it. `lengths` has an entry for each of `rows`."""
    bucket_of = np.searchsorted(widths, lengths)
    return [LengthBucket(rows[bucket_of == number], width) for number, width in enumerate(widths)]


def choose_buckets(rows: Array, lengths: Array, width: int, limits: BucketLimits) -> list[LengthBucket]:
    """Return buckets that cover `rows`, widest first. `lengths` has an entry for every row of the stream.

    Unless every bucket has the stream's own `width`, two differ in width. That shows which axes of a result run over
    tokens, where a single width could equal a hidden size by chance.
    """
    if limits.with_ranks and not limits.max_tokens:
        limits = limits._replace(calls=limits.calls or _CALLS_WITH_RANKS)
    if limits.calls == 1:
        return [LengthBucket(rows, width)] if len(rows) else [_dummy(0, max(width, 1))]
    buckets = _cover(rows, lengths, width, limits) if len(rows) else [_dummy(0, 3), _dummy(0, 2)]
    if limits.with_ranks:
        calls = limits.calls or max_over_ranks(len(buckets))
        buckets += [_dummy(buckets[-1].rows[0], buckets[-1].width)] * (calls - len(buckets))
    return buckets


def _cover(rows: Array, lengths: Array, width: int, limits: BucketLimits) -> list[LengthBucket]:
    lengths = np.minimum(-(-np.maximum(lengths, 1) // limits.multiple) * limits.multiple, width)
    cost = call_cost(limits.device.type)
    needed = lengths[rows]
    widths = least_padding_widths(needed, limits.calls) if limits.calls else cheapest_widths(needed, cost)
    buckets = into_buckets(rows, needed, widths)[::-1]
    if limits.max_tokens:
        buckets = [piece for bucket in buckets for piece in _split(bucket, lengths, limits.max_tokens)]
    widest = buckets[0].width
    if buckets[-1].width < widest or widest == width:
        return buckets
    # All buckets have one width. Either a dummy adds a second width, or the stream runs at its own.
    dummy_costs_more = len(rows) * (width - widest) <= cost + widest
    if dummy_costs_more and not (limits.calls or limits.max_tokens):
        return [LengthBucket(rows, width)]
    return [*buckets, _dummy(rows[0], min(widest + limits.multiple, width))]


def _split(bucket: LengthBucket, lengths: Array, max_tokens: int) -> list[LengthBucket]:
    """Split a bucket into the fewest even pieces that fit `max_tokens`, longest rows first."""
    most_rows = max(max_tokens // max(bucket.width, 1), 1)
    longest_first = bucket.rows[np.argsort(-lengths[bucket.rows], kind="stable")]
    pieces = np.array_split(longest_first, -(-len(bucket.rows) // most_rows))
    return [LengthBucket(rows, int(lengths[rows[0]])) for rows in pieces]


def _dummy(row: int, width: int) -> LengthBucket:
    return LengthBucket(np.array([row]), width, is_dummy=True)


def run_buckets(fn: Callable[..., Any], inputs: PaddedInputs, buckets: Sequence[LengthBucket]) -> Any:
    """Call `fn` on each bucket, and return the results in the inputs' order and at their width."""
    # Every bucket is cut out before the first call, because copying indices to a GPU waits for the work queued on it.
    calls = [_arguments_for(bucket, inputs) for bucket in buckets]
    computed = np.concatenate([bucket.rows[:0] if bucket.is_dummy else bucket.rows for bucket in buckets])
    result_of = np.zeros(len(inputs.representatives), np.int64)
    result_of[computed] = np.arange(len(computed))
    order = torch.from_numpy(result_of[inputs.representatives]).to(next(iter(inputs.by_token.values())).device)

    def join(pieces: Sequence[Tensor], name: str) -> Tensor:
        return torch.cat(_padded_back(pieces, name, buckets, inputs)).index_select(0, order.to(pieces[0].device))

    return join_results([fn(**arguments) for arguments in calls], join)


def _arguments_for(bucket: LengthBucket, inputs: PaddedInputs) -> dict[str, Tensor]:
    rows = torch.from_numpy(bucket.rows)
    columns = slice(-bucket.width, None) if inputs.left else slice(bucket.width)
    arguments = {key: value[:, columns] for key, value in inputs.by_token.items()} | dict(inputs.by_row)
    return {key: value.index_select(0, rows.to(value.device)) for key, value in arguments.items()}


def join_results(results: Sequence[Any], join: Callable[[Sequence[Tensor], str], Tensor]) -> Any:
    """Merge several calls' results into one, by calling `join(tensors, their name)` on the tensors that correspond."""

    def join_leaves(leaves: Sequence[Any], name: str) -> Tensor | None:
        if isinstance(leaves[0], Tensor):
            return join(leaves, name)
        if hasattr(leaves[0], "get_seq_length"):  # a transformers cache is of use only to the call that made it
            return None
        raise Error(f"fn's {name} is {show(leaves[0])}, which cannot be joined across parts. {_CURE}.")

    return zip_leaves(join_leaves, results, "result", from_model=True)


def _padded_back(
    pieces: Sequence[Tensor], name: str, buckets: Sequence[LengthBucket], inputs: PaddedInputs
) -> list[Tensor]:
    """Pad the token axes of each bucket's result to the inputs' width."""
    if any(piece.shape[:1] != (len(bucket.rows),) for piece, bucket in zip(pieces, buckets, strict=True)):
        raise Error(
            f"fn's {name} must have one entry a row, but parts of {[len(each.rows) for each in buckets]} rows gave "
            f"shapes {[list(piece.shape) for piece in pieces]}. {_CURE}: a mean of the parts' means is not the batch's."
        )
    axes = _token_axes(pieces, name, [bucket.width for bucket in buckets])
    padded = []
    for piece, bucket in zip(pieces, buckets, strict=True):
        if bucket.is_dummy:  # kept in the graph, so that every rank also makes the same backward passes
            piece = piece[:0]
        for axis in axes:
            piece = _resize(piece, axis, max(piece.shape[axis] + inputs.width - bucket.width, 0), inputs.left)
        padded.append(piece)
    return padded


def _token_axes(pieces: Sequence[Tensor], name: str, widths: list[int]) -> list[int]:
    """Return the axes that grow with the width. They may fall short of it, as `logits[:, :-1]` does."""
    axes = [axis for axis in range(1, pieces[0].ndim) if len({piece.shape[axis] for piece in pieces}) > 1]
    for axis in axes:
        sizes = [piece.shape[axis] for piece in pieces]
        shortfalls = {width - size for width, size in zip(widths, sizes, strict=True)}
        if len(shortfalls) > 1 or min(shortfalls) < 0:
            raise Error(
                f"Axis {axis} of fn's {name} must keep its size or follow the width, but widths {widths} gave {sizes}. "
                "Pad it inside fn."
            )
    return axes


def _resize(piece: Tensor, axis: int, size: int, left: bool) -> Tensor:
    missing = size - piece.shape[axis]
    if missing <= 0:
        return piece.narrow(axis, 0, size)
    zeros = piece.new_zeros(*piece.shape[:axis], missing, *piece.shape[axis + 1 :])
    return torch.cat([zeros, piece] if left else [piece, zeros], axis)
