"""A mix as a source of plans, and its saved state, which has a position for each plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from plait._core.errors import Error, SpecError, show
from plait._core.hashing import fingerprint
from plait._data.mix.mix import Mix
from plait._data.mix.mixture import Mixture
from plait._encoding.spec.batch import Batch
from plait._loading.loader.mix_options import distinct_fields, sizes_of
from plait._loading.loader.mix_plans import MixPlans
from plait._loading.loader.source import LoaderOptions, plan_source
from plait._loading.loader.state import (
    STATE_VERSION,
    changed_settings,
    differences,
    refuse_changes,
    require_keys,
    require_position,
    require_within_epoch,
    saved_settings,
    way_to_the_earlier_store,
)
from plait._loading.loader.whole_source import WholeSource
from plait._loading.planner.ranks import Position, count_steps

# Where each dataset's rows of an epoch start follows from the earlier epochs' amounts, as the mix now has them.
_AFRESH = (
    "Without the state, set_epoch() starts an epoch as if the run had always had this mix, which may repeat records "
    "of this epoch and of earlier ones, and pass over others. To change weights between epochs without that, give "
    "weights a list with those of each epoch so far, and then the new ones."
)


@plan_source.register(Mix)
class MixSource(WholeSource):
    """It has one plan for all its datasets or, in separate batches, one for each."""

    rows: Mixture

    def __init__(self, data: Mix, options: LoaderOptions) -> None:
        mixture, plans = data._records, []
        specs = [shared.records.compiled for shared in mixture.sharing]
        for shared, distinct in zip(mixture.sharing, distinct_fields(specs, options.distinct), strict=True):
            sizes = sizes_of(mixture.names[shared.datasets.start], mixture, options.sizes)
            plans.append(MixPlans(mixture, shared, replace(options.settings, **sizes), distinct))
        super().__init__(mixture, plans, options)
        if mixture.separate and options.settings.drop_last:
            self._require_every_dataset()

    def _require_every_dataset(self) -> None:
        dropped = {
            name: None
            for epoch in range(len(self.rows.quotas.amounts))
            for name, plans in zip(self.rows.names, self.plans, strict=True)
            if plans.rows_in(epoch) and not count_steps(plans.count(epoch), self.options.world_size, drop_last=True)
        }
        if dropped:
            raise SpecError(
                f"drop_last would drop all of {show(list(dropped))}, whose share does not fill one step on all ranks. "
                "Give it smaller batches, or more weight."
            )

    def _row_of_filler(self, filler: Batch) -> int:
        [name] = set(filler.info.datasets or ())
        return int(self.rows.first_rows[self.rows.names.index(name)])

    def save(self, epoch: int, position: Position) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "epoch": epoch,
            "delivered": list(position),
            "plan": self._fingerprint(epoch) if any(position) else None,
            "mix": _identity(self.rows),
            "settings": list(map(saved_settings, self.plans)),
        }

    def _restore(self, state: Mapping[str, Any]) -> tuple[int, Position]:
        if "mix" not in state:
            refuse_changes(["one dataset (now a mix)"], _AFRESH)
        require_keys(state, ("epoch", "delivered", "plan", "settings"))
        _require_same_mix(state["mix"], self.rows)
        epoch, position, count = state["epoch"], state["delivered"], len(self.plans)
        if not all(isinstance(each, list | tuple) and len(each) == count for each in (position, state["settings"])):
            raise Error(f"The state needs {count} positions and settings. Pass it as it was saved.")
        for saved, plans in zip(state["settings"], self.plans, strict=True):
            refuse_changes(changed_settings(saved, plans), _AFRESH)
        require_position(epoch, position)
        for delivered, plans in zip(position, self.plans, strict=True):
            require_within_epoch(epoch, delivered, plans)
        if state["plan"] not in (None, self._fingerprint(epoch)):
            cure = way_to_the_earlier_store(self.rows.datasets, state["mix"]["data"])
            raise Error(
                "The state is a place in another plan: a store was built by other rules then, or on another day under "
                f"a template with a date. {cure} {_AFRESH}"
            )
        return epoch, tuple(position)

    def _fingerprint(self, epoch: int) -> str:
        return fingerprint([plans.fingerprint(epoch) for plans in self.plans])


def _identity(mixture: Mixture) -> dict[str, Any]:
    return {
        "names": list(mixture.names),
        "data": [records.fingerprints["data"] for records in mixture.datasets],
        "spec": [records.fingerprints["spec"] for records in mixture.datasets],
        "by": mixture.by,
        "separate": mixture.separate,
        "quotas": {mixture.quotas.unit: [list(amounts) for amounts in mixture.quotas.amounts]},
    }


def _require_same_mix(then: Mapping[str, Any], mixture: Mixture) -> None:
    now = _identity(mixture)
    require_keys(then, list(now))
    if then["names"] != now["names"]:
        refuse_changes([f"the datasets {show(then['names'])} (now {show(now['names'])})"], _AFRESH)
    for name, records, data, spec in zip(mixture.names, mixture.datasets, then["data"], then["spec"], strict=True):
        if changes := differences({"data": data, "spec": spec}, records):
            cure = way_to_the_earlier_store([records], [data])
            refuse_changes([f"{changes[0]} in {show([name])}"], f"{cure} {_AFRESH}")
    changes = [f"{key}={show(then[key])} (now {show(now[key])})" for key in ("by", "separate") if then[key] != now[key]]
    if then["quotas"] != now["quotas"]:
        changes.append("other weights, another temperature or another size")
    refuse_changes(changes, _AFRESH)
