"""Which rows `apply` runs together, and at what width."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from plait._core.buckets import call_cost, cheapest_widths, least_padding_widths
from plait._core.ragged import Array
from plait._model.ranks import most_of_any_rank

_PARTS_WITH_RANKS = 6  # ranks could agree on a better number only by talking, and a lone caller would wait for ever


class Part(NamedTuple):
    """One call. A spare part borrows a row, and its results are dropped."""

    rows: Array
    width: int
    spare: bool = False


class Budget(NamedTuple):
    """What decides the calls. `with_ranks`, every rank must make as many as the others."""

    device: torch.device
    parts: int | None = None
    max_tokens: int | None = None
    multiple: int = 1
    with_ranks: bool = False


def plan_parts(lengths: Array, width: int, twins: Array, budget: Budget) -> list[Part]:
    """Calls that cover the rows which are their own `twins`.

    Unless every call has the stream's own `width`, two differ in width. That shows which axes of a result run over
    tokens, where a single width could equal a hidden size by chance.
    """
    rows = np.unique(twins)
    if budget.with_ranks and not budget.max_tokens:
        budget = budget._replace(parts=budget.parts or _PARTS_WITH_RANKS)
    if budget.parts == 1:
        return [Part(rows, width)] if len(rows) else [_spare(0, max(width, 1))]
    plan = _cover(rows, lengths, width, budget) if len(rows) else [_spare(0, 3), _spare(0, 2)]
    if budget.with_ranks:
        calls = budget.parts or most_of_any_rank(len(plan))
        plan += [_spare(plan[-1].rows[0], plan[-1].width)] * (calls - len(plan))
    return plan


def _cover(rows: Array, lengths: Array, width: int, budget: Budget) -> list[Part]:
    lengths = np.minimum(-(-np.maximum(lengths, 1) // budget.multiple) * budget.multiple, width)
    cost = call_cost(budget.device.type)
    own = lengths[rows]
    widths = least_padding_widths(own, budget.parts) if budget.parts else cheapest_widths(own, cost)
    part_of = np.searchsorted(widths, own)
    plan = [Part(rows[part_of == part], widths[part]) for part in reversed(range(len(widths)))]
    if budget.max_tokens:
        plan = _within(budget.max_tokens, plan, lengths)
    if plan[-1].width < plan[0].width or plan[0].width == width:
        return plan
    spare_is_too_dear = len(rows) * (width - plan[0].width) <= cost + plan[0].width
    if spare_is_too_dear and not (budget.parts or budget.max_tokens):
        return [Part(rows, width)]
    return [*plan, _spare(rows[0], min(plan[0].width + budget.multiple, width))]


def _within(max_tokens: int, plan: list[Part], lengths: Array) -> list[Part]:
    """Each part in the fewest even pieces that fit, longest rows first."""
    pieces = []
    for rows, width, _ in plan:
        count = -(-len(rows) // max(max_tokens // max(width, 1), 1))
        longest_first = rows[np.argsort(-lengths[rows], kind="stable")]
        pieces += [Part(piece, int(lengths[piece[0]])) for piece in np.array_split(longest_first, count)]
    return pieces


def _spare(row: int, width: int) -> Part:
    return Part(np.array([row]), width, spare=True)
