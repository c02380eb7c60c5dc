"""Under a budget of distinct tokens: rows that stay in one batch, because they share tokens."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait._core.footprint import DistinctFootprint
from plait._core.ragged import Array, Ragged, offsets_of, owners
from plait._loading.planner.cost import Footprints


class SortedRows:
    """Rows in `trie_order`. A run costs its first row, and what each other does not share with the one before."""

    def __init__(self, alone: Array, shared: Array) -> None:
        self._shared, self._sums = shared, offsets_of(alone - shared)

    def __len__(self) -> int:
        return len(self._shared)

    def costs(self, starts: Array, stops: Array) -> Array:
        """Return the cost of each run. None may be empty."""
        return self._sums[stops] - self._sums[starts] + self._shared[starts]

    def reach(self, starts: Array, max_tokens: int) -> Array:
        """Return where the longest run from each start stops."""
        return self._sums.searchsorted(self._sums[starts] - self._shared[starts] + max_tokens, "right") - 1


@dataclass(frozen=True)
class Bundles:
    """Lists of rows, each of which the planner puts into a batch as if it were one row with this `footprint`."""

    rows: Ragged
    footprint: DistinctFootprint

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def first_rows(self) -> Array:
        return self.rows.values[self.rows.starts]

    @property
    def footprints(self) -> Footprints:
        return self.footprint.as_packed()

    def take(self, chosen: Array) -> Bundles:
        return Bundles(self.rows.take(chosen), self.footprint.take(chosen))

    def rows_of(self, batches: Ragged) -> Ragged:
        """Turn lists of bundles into lists of their rows."""
        rows = self.rows.take(batches.values)
        return Ragged(rows.values, rows.offsets[batches.offsets])


def bundle(footprint: DistinctFootprint, records: Array, families: Array | None, max_tokens: int) -> Bundles:
    """Join the rows of each record, and then the records of each family, as far as they fit. Each row must fit alone.

    `records` and `families` have a number for each row. The bundles, and the rows in each, come in the rows' order.
    """
    bundles = Bundles(Ragged(np.arange(len(records)), np.arange(len(records) + 1)), footprint)
    for keys in (records, families):
        if keys is not None and len(bundles):
            bundles = _joined(bundles, keys[bundles.first_rows], max_tokens)
    return bundles


def _joined(bundles: Bundles, keys: Array, max_tokens: int) -> Bundles:
    """Join bundles with equal keys."""
    by_key = keys.argsort(kind="stable")
    runs = np.flatnonzero(np.concatenate([[True], np.diff(keys[by_key]) != 0, [True]]))
    if len(runs) > len(keys):
        return bundles
    within, shared = bundles.footprint.take(by_key).sorted_within(runs)
    order = by_key[within]
    footprint = bundles.footprint.take(order)
    in_order = SortedRows(footprint.alone, shared)

    starts, stops, cuts = runs[:-1], runs[1:], [runs]
    while len(starts):  # each round cuts one batch's worth off every run that is still too long
        starts = in_order.reach(starts, max_tokens)
        starts, stops = starts[starts < stops], stops[starts < stops]
        cuts.append(starts)
    bounds = np.sort(np.concatenate(cuts))

    rows = bundles.rows_of(Ragged(order, bounds))
    rows = Ragged(rows.values[np.lexsort((rows.values, owners(rows.lengths)))], rows.offsets)
    leads = [lead.longest_of(bounds) for lead in footprint.leads]
    joined = Bundles(rows, DistinctFootprint(in_order.costs(bounds[:-1], bounds[1:]), leads))
    return joined.take(joined.first_rows.argsort())
