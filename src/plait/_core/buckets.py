"""Dividing rows into a few buckets by length, each padded to its own width.

`ops.apply` and `compact` run a model once for each bucket, and `inspect` says what that would save.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from plait._core.ragged import Array

MOST_BUCKETS = 12


def call_cost(device_type: str) -> int:
    """Return how many tokens take as long to compute as one more call of a model.

    On a CPU `benchmarks/call_cost.py` finds about 140, and slicing and joining add to that. The figure for other
    devices is unmeasured, and errs towards few calls.
    """
    return 192 if device_type == "cpu" else 4096


def least_padding_widths(lengths: Array, buckets: int) -> list[int]:
    """Return the ascending widths that pad the rows least: lengths [1, 2, 2, 9] in two buckets give [2, 9]."""
    widths = np.unique(lengths)
    if len(widths) <= buckets:
        return widths.tolist()
    return next(chosen for _, chosen in _best_divisions(lengths, np.asarray) if len(chosen) == buckets)


def cheapest_widths(lengths: Array, bucket_cost: int, row_cost: Callable[[Array], Array] = np.asarray) -> list[int]:
    """Return the widths of as many buckets as repay their cost. A row costs `row_cost` of its bucket's width."""
    least, best = np.inf, []
    for cost, widths in _best_divisions(lengths, row_cost):
        if cost + bucket_cost >= least or len(widths) > MOST_BUCKETS:  # each further bucket saves less than the last
            break
        least, best = cost, widths
    return best


def _best_divisions(lengths: Array, row_cost: Callable[[Array], Array]) -> Iterator[tuple[float, list[int]]]:
    """Yield the least total cost and the widths that reach it: for one bucket, then for two, and so on."""
    widths, counts = np.unique(lengths, return_counts=True)
    rows_up_to, costs = counts.cumsum(), row_cost(widths)
    # added[j, i]: the cost of a bucket of width j that follows one of width i.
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
