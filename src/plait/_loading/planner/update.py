"""One update's rows as batches of even cost. They may be grouped in any way, since their gradients are summed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from itertools import pairwise

import numpy as np

from plait._core.footprint import DistinctFootprint
from plait._core.ragged import Array, Ragged
from plait._loading.planner.bundles import SortedRows
from plait._loading.planner.cost import Footprints, batch_costs, record_costs, select
from plait._loading.planner.cut import cut
from plait._loading.planner.order import length_order
from plait._loading.planner.planner import Settings, plan_epoch
from plait._loading.planner.ranks import split_batches

_KEY = np.uint64(0)  # nothing here is random
_REACH = 64  # rows by which a cut may move to a cheaper place


class UpdatePlanner(ABC):
    """Sorts the rows once, and cuts that order into runs. There must be rows, and each must fit alone."""

    def __init__(self, order: Array, alone: Array, max_tokens: int) -> None:
        self._order, self._largest_row, self._max_tokens = order, int(alone.max()), max_tokens
        self.cheapest_row = int(np.where(alone > 0, alone, max_tokens + 1).argmin())  # models fail on an empty one

    @abstractmethod
    def _cut(self, most: int) -> Array:
        """Return the offsets of the longest runs that each cost at most so much."""

    @abstractmethod
    def _costs(self, bounds: Array) -> Array: ...

    def _improved(self, bounds: Array) -> Array:
        return bounds

    def fewest_batches(self) -> int:
        return len(self._cut(self._max_tokens)) - 1

    def plan(self, count: int) -> Ragged:
        """Return `count` batches, or one for each row if those are fewer. The costliest come first."""
        count = min(count, len(self._order))
        budgets = range(max(self._largest_row, 1), self._max_tokens)
        tightest = budgets.start + bisect_left(budgets, True, key=lambda most: len(self._cut(most)) - 1 <= count)
        bounds = self._improved(np.append(0, split_batches(self._cut(tightest), count)))
        batches = Ragged(self._order, bounds).take((-self._costs(bounds)).argsort(kind="stable"))
        return self._arranged(batches)

    def _arranged(self, batches: Ragged) -> Ragged:
        return Ragged(np.concatenate(list(map(np.sort, batches))), batches.offsets)


class PaddedPlanner(UpdatePlanner):
    """Counts tokens with their padding, and so sorts by length."""

    def __init__(self, footprints: Footprints, max_tokens: int) -> None:
        super().__init__(length_order(footprints, _KEY), record_costs(footprints), max_tokens)
        self._footprints = select(footprints, self._order)

    def _cut(self, most: int) -> Array:
        return cut(self._footprints, most, _KEY)

    def _costs(self, bounds: Array) -> Array:
        return batch_costs(self._footprints, Ragged(np.arange(len(self._order)), bounds))


class PackedRowsPlanner(UpdatePlanner):
    """Fills the batches of a stream that is packed into several rows. They all cost the same, so fewest is best."""

    def __init__(self, footprints: Footprints, max_tokens: int) -> None:
        alone, settings = record_costs(footprints), Settings(max_tokens=max_tokens, group_by_length=True, shuffle=False)
        self._batches = plan_epoch(len(alone), footprints, settings, 0)
        super().__init__(self._batches.values, alone, max_tokens)

    def _cut(self, most: int) -> Array:
        return self._batches.offsets

    def _costs(self, bounds: Array) -> Array:
        return np.zeros(len(bounds) - 1)

    def _arranged(self, batches: Ragged) -> Ragged:
        return batches  # in another order they might not fit


class DistinctPlanner(UpdatePlanner):
    """Counts distinct tokens, and so sorts by ids."""

    def __init__(self, footprint: DistinctFootprint, max_tokens: int) -> None:
        order, shared = footprint.sorted_within(np.array([0, len(footprint.alone)]))
        super().__init__(order, footprint.alone, max_tokens)
        self._rows = SortedRows(footprint.alone[order], shared)

    def _cut(self, most: int) -> Array:
        reach, bounds = self._rows.reach(np.arange(len(self._rows)), most), [0]
        while bounds[-1] < len(reach):
            bounds.append(reach[bounds[-1]])
        return np.array(bounds)

    def _costs(self, bounds: Array) -> Array:
        return self._rows.costs(bounds[:-1], bounds[1:])

    def _improved(self, bounds: Array) -> Array:
        """Move the cuts to where little is shared, since the prefix at a cut is computed on both of its sides.

        Dynamic programming finds the nearby cuts with the lowest sum of the costs' fourth powers. The plain sum would
        not keep the batches even, and the largest cost alone would not tell cheap cuts from dear ones.
        """
        nearby = (bounds[1:-1, None] + np.arange(-_REACH, _REACH + 1)).clip(1, len(self._rows) - 1)
        places = [bounds[:1], *nearby, bounds[-1:]]
        totals, came_from = np.zeros(1), []
        for starts, stops in pairwise(places):
            costs = self._rows.costs(starts[:, None], stops)
            is_possible = (starts[:, None] < stops) & (costs <= self._max_tokens)
            squares = np.square(costs, dtype=np.float64)  # products round alike on every rank's CPU, and powers may not
            options = totals[:, None] + np.where(is_possible, squares * squares, np.inf)
            totals = options.min(axis=0)
            came_from.append(options.argmin(axis=0))
        chosen, improved = 0, bounds.copy()
        for number in range(len(came_from) - 1, 0, -1):
            chosen = came_from[number][chosen]
            improved[number] = places[number][chosen]
        return improved
