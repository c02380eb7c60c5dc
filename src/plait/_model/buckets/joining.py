"""Putting the results of `apply`'s calls back together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error, show
from plait._model.buckets.cutting import Part

_CURE = "Return tensors with one entry a row or a token, and reduce them afterwards"


def join_results(results: Sequence[Any], join: Callable[[Sequence[Tensor], str], Tensor], name: str = "result") -> Any:
    """One result of the same structure as `results`, with `join` applied to the tensors at each place."""
    first = results[0]
    if isinstance(first, Tensor):
        return join(results, name)
    if isinstance(first, Mapping):
        joined = {key: join_results([result[key] for result in results], join, f"{name}[{key!r}]") for key in first}
        return type(first)(**joined) if is_dataclass(first) else joined
    if isinstance(first, tuple | list):
        items = [join_results(item, join, f"{name}[{place}]") for place, item in enumerate(zip(*results, strict=True))]
        return getattr(first, "_make", type(first))(items)
    if first is None or hasattr(first, "get_seq_length"):  # a transformers cache serves only the call that made it
        return None
    raise Error(f"fn's {name} is {show(first)}, which cannot be joined across parts. {_CURE}.")


def join_tensors(
    pieces: Sequence[Tensor], name: str, *, plan: Sequence[Part], order: Tensor, width: int, left: bool
) -> Tensor:
    """Pad each piece's token axes back to the stream's width, and put the rows in their places."""
    if any(piece.shape[:1] != (len(part.rows),) for piece, part in zip(pieces, plan, strict=True)):
        raise Error(
            f"fn's {name} must have one entry a row, but parts of {[len(part.rows) for part in plan]} rows gave "
            f"shapes {[list(piece.shape) for piece in pieces]}. {_CURE}: a mean of the parts' means is not the batch's."
        )
    axes = _token_axes(pieces, name, plan)
    padded = []
    for piece, part in zip(pieces, plan, strict=True):
        if part.spare:  # kept in the graph, so that every rank also makes the same backward passes
            piece = piece[:0]
        for axis in axes:
            piece = _resize(piece, axis, max(piece.shape[axis] + width - part.width, 0), left)
        padded.append(piece)
    return torch.cat(padded).index_select(0, order.to(pieces[0].device))


def _token_axes(pieces: Sequence[Tensor], name: str, plan: Sequence[Part]) -> list[int]:
    """The axes that grow with the width. They may fall short of it, as `logits[:, :-1]` does."""
    axes = [axis for axis in range(1, pieces[0].ndim) if len({piece.shape[axis] for piece in pieces}) > 1]
    for axis in axes:
        shortfalls = {part.width - piece.shape[axis] for piece, part in zip(pieces, plan, strict=True)}
        if len(shortfalls) > 1 or min(shortfalls) < 0:
            raise Error(
                f"Axis {axis} of fn's {name} must keep its size or follow the width, but widths "
                f"{[part.width for part in plan]} gave {[piece.shape[axis] for piece in pieces]}. Pad it inside fn."
            )
    return axes


def _resize(piece: Tensor, axis: int, size: int, left: bool) -> Tensor:
    missing = size - piece.shape[axis]
    if missing <= 0:
        return piece.narrow(axis, 0, size)
    zeros = piece.new_zeros(*piece.shape[:axis], missing, *piece.shape[axis + 1 :])
    return torch.cat([zeros, piece] if left else [piece, zeros], axis)
