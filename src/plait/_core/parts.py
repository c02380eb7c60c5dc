"""Running rows in a few parts by length: `ops.apply` and `compact` do it, and `inspect` says what it would save."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from plait._core.ragged import Array

MOST_PARTS = 12


def call_cost(device_type: str) -> int:
    """How many tokens take as long as one more call of a model.

    On a CPU `benchmarks/call_cost.py` finds about 140, to which cutting and joining add. The other figure is
    unmeasured, and errs towards few calls.
    """
    return 192 if device_type == "cpu" else 4096


def least_padding_widths(lengths: Array, parts: int) -> list[int]:
    """The widths, ascending, that hold the rows in the fewest cells: [1, 2, 2, 9] in two parts gives [2, 9]."""
    widths = np.unique(lengths)
    if len(widths) <= parts:
        return widths.tolist()
    return next(chosen for _, chosen in _best_cuts(lengths, np.asarray) if len(chosen) == parts)


def cheapest_widths(lengths: Array, part_cost: int, row_cost: Callable[[Array], Array] = np.asarray) -> list[int]:
    """As `least_padding_widths`, with as many parts as repay their cost. A row costs `row_cost` of its part's width."""
    least, best = np.inf, []
    for cost, widths in _best_cuts(lengths, row_cost):
        if cost + part_cost >= least or len(widths) > MOST_PARTS:  # each further part saves less than the last
            break
        least, best = cost, widths
    return best


def _best_cuts(lengths: Array, row_cost: Callable[[Array], Array]) -> Iterator[tuple[float, list[int]]]:
    """The least cost of the rows, and its widths: in one part, then in two, and so on."""
    widths, counts = np.unique(lengths, return_counts=True)
    rows_up_to, costs = counts.cumsum(), row_cost(widths)
    # added[j, i]: the cost of a part of width j that follows one of width i.
    rows_between = rows_up_to[:, None] - rows_up_to
    added = np.where(rows_between > 0, rows_between * costs[:, None], np.inf)
    least = rows_up_to * costs
    previous: list[Array] = []
    for _ in widths:
        chosen = [len(widths) - 1]
        for best in reversed(previous):
            chosen.append(best[chosen[-1]])
        yield least[-1], widths[chosen[::-1]].tolist()
        totals = least + added
        previous.append(totals.argmin(axis=1))
        least = totals.min(axis=1)
