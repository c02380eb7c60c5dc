"""One dataset as a source of plans, and its saved state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait._core.arguments import require_count
from plait._core.errors import Error, show
from plait._data.dataset.dataset import Dataset
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.views import Spread
from plait._loading.loader.plans import Plans
from plait._loading.loader.source import LoaderOptions, plan_source
from plait._loading.loader.state import (
    AFRESH,
    STATE_VERSION,
    changed_settings,
    differences,
    knows_states_without_a_plan,
    refuse_changes,
    require_keys,
    require_position,
    require_within_epoch,
    saved_settings,
    way_to_the_earlier_store,
)
from plait._loading.loader.whole_source import WholeSource
from plait._loading.planner.cost import record_costs
from plait._loading.planner.planner import Settings
from plait._loading.planner.ranks import Position, Steps, deal


@plan_source.register(Dataset)
class DatasetSource(WholeSource):
    rows: RecordSet

    def __init__(self, data: Dataset, options: LoaderOptions) -> None:
        for name, size in options.sizes.items():
            require_count(name, size)
        records = _within_budget(data._records, options.settings)
        super().__init__(records, [Plans(records, options.settings, options.distinct)], options)

    def every_row(self, epoch: int) -> Steps:
        """Return this rank's share of the whole epoch, with nothing dropped."""
        plan = self.plans[0].without_dropping(epoch)
        share = deal(plan, 0, self.options.rank, self.options.world_size, drop_last=False)
        return Steps.of([share], self.start(epoch), np.arange(len(share.delivered)), [0])

    def save(self, epoch: int, position: Position) -> dict[str, Any]:
        [plans], [delivered] = self.plans, position
        plan = plans.fingerprint(epoch) if delivered else None  # an epoch's start is the same position in any plan
        state = {"version": STATE_VERSION, "epoch": epoch, "delivered": delivered, "plan": plan}
        state |= self.rows.fingerprints | saved_settings(plans)
        if self.rows.date:
            state["date"] = self.rows.date
        return state

    def _restore(self, state: Mapping[str, Any]) -> tuple[int, Position]:
        [plans] = self.plans
        if "mix" in state:
            refuse_changes(["a mix (now one dataset)"])
        require_keys(state, ["epoch", "delivered", "data", "spec"])
        if changes := differences(state, self.rows):
            cure = way_to_the_earlier_store([self.rows], [state["data"]])
            refuse_changes(changes + changed_settings(state, plans), f"{cure} {AFRESH}")
        refuse_changes(changed_settings(state, plans))
        epoch, delivered = state["epoch"], state["delivered"]
        require_position(epoch, [delivered])
        if not self._has_the_same_plan(state):
            raise self._other_plan(state)
        require_within_epoch(epoch, delivered, plans)
        return epoch, (delivered,)

    def _has_the_same_plan(self, state: Mapping[str, Any]) -> bool:
        if "plan" not in state:
            return not state["delivered"] or knows_states_without_a_plan(self.rows)
        return state["plan"] is None or state["plan"] == self.plans[0].fingerprint(state["epoch"])

    def _other_plan(self, state: Mapping[str, Any]) -> Error:
        day, together = state.get("date"), self.options.settings.together
        if (None, together) in self.rows.added:
            return Error(
                f"The state is a place in another plan: the values {together!r} differ. Restore those. {AFRESH}"
            )
        if day and day != self.rows.date:
            cause = f"the chat template printed the date {show(day)} then"
            cure = f"Prepare the data with date={show(day)} in its recipe or Chat."
        else:
            cause = "the store was built by other rules then, and the records' lengths or number may differ"
            cure = way_to_the_earlier_store([self.rows], [state["data"]])
        return Error(f"The state is a place in another plan: {cause}. {cure} {AFRESH}")


def _within_budget(records: RecordSet, settings: Settings) -> RecordSet:
    """Give each member of a record that is over the budget a row of its own, if the spec allows that."""
    if records.compiled.spread is None or settings.max_tokens is None:
        return records
    if settings.count == "distinct":
        costs = records.distinct_footprint(slice(None), epoch=0, seed=0).alone
    else:
        costs = record_costs(records.footprints(slice(None), epoch=0, seed=0))
    is_over = costs > settings.max_tokens
    return Spread(records, is_over) if is_over.any() else records
