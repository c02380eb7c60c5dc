"""Running a stream's rows in a few parts by length: `ops.apply` does it, and `inspect` says what it would save."""

from __future__ import annotations

import numpy as np

from plait._core.ragged import Array

DEFAULT_PARTS = 6  # the fastest on MS MARCO in `benchmarks/step.py --sweep`, on a CPU


def least_padding_widths(lengths: Array, parts: int) -> list[int]:
    """The widths, ascending, that hold the rows in the fewest cells: [1, 2, 2, 9] in two parts gives [2, 9]."""
    widths, counts = np.unique(lengths, return_counts=True)
    if len(widths) <= parts:
        return widths.tolist()
    rows_up_to = counts.cumsum()
    # added[j, i]: the cells of a part of width j that follows one of width i.
    rows_between = rows_up_to[:, None] - rows_up_to
    added = np.where(rows_between > 0, rows_between * widths[:, None], np.inf)
    cells, previous = rows_up_to * widths, []
    for _ in range(parts - 1):
        totals = cells + added
        previous.append(totals.argmin(axis=1))
        cells = totals.min(axis=1)
    chosen = [len(widths) - 1]
    for best in reversed(previous):
        chosen.append(best[chosen[-1]])
    return widths[chosen[::-1]].tolist()
