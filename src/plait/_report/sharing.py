"""Whether a loader should count distinct tokens."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from plait._core.errors import show
from plait._core.ragged import Array
from plait._data.dataset import RecordSet
from plait._data.dataset.families import families_of_rows
from plait._data.mix.cycle import count_tokens
from plait._encoding.spec.sharing import fixed_packs
from plait._loading.planner.bundles import bundle
from plait._report.wording import percent

_WORTH_IT = 0.25  # of the tokens: a smaller saving does not repay the need for a model without dropout
_FEWEST_FAMILIES = 8  # with fewer, keeping each together would leave little to shuffle


class Saving(NamedTuple):
    setting: str
    advice: str


def saving_by_distinct_tokens(data: RecordSet, rows: Array, least_budget: int) -> Saving | None:
    """Advise `count="distinct"` if a record's rows share many tokens, or the records that agree in a kept column."""
    if fixed_packs(data.compiled) or data.compiled.inference:
        return None
    footprint, records = data.distinct_footprint(rows, epoch=0, seed=0), data.row_records[rows]
    tokens = int(count_tokens(data, rows, 0, 0).sum())

    def whole_bundles(families: Array | None) -> Array:
        return bundle(footprint, records, families, tokens).footprint.alone

    costs, together = whole_bundles(None), None
    for column in data.compiled.keep:
        joined = whole_bundles(families_of_rows(data, column)[rows])
        if joined.sum() < (1 - _WORTH_IT) * costs.sum() and len(joined) >= _FEWEST_FAMILIES:
            costs, together = joined, column
    if costs.sum() >= (1 - _WORTH_IT) * tokens:
        return None
    budget = 2 ** math.ceil(
        math.log2(max(np.median(costs), footprint.alone.max(), least_budget * costs.sum() / tokens))
    )
    budget = max(budget, int(data.distinct_footprint(rows, epoch=None, seed=0).alone.max()))
    setting = f'max_tokens={budget}, count="distinct"' + (f", together={show(together)}" if together else "")
    whose = f"the records of one {show(together)}" if together else "the rows of a record"
    advice = (
        f'Use count="distinct" with plait.compact(model): {percent(tokens - costs.sum(), tokens)} of the tokens are '
        f"shared among {whose}, which then stay in one batch and compute them once. The model must have no dropout."
    )
    return Saving(setting, advice)
