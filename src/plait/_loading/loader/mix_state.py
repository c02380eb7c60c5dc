"""A loader's saved state on a mix. It has a position for each plan, and names what each dataset gives to an epoch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from plait._core.arguments import require_count
from plait._core.errors import Error, show
from plait._core.hashing import fingerprint
from plait._data.mix import Mixture
from plait._loading.loader.identity import differences, way_to_the_earlier_store
from plait._loading.loader.plans import Plans
from plait._loading.loader.state import changed_settings, planner_of, refuse_changes, require_keys
from plait._loading.planner import Position

# Where each dataset's stretch of an epoch starts follows from the earlier epochs' amounts, as the mix now has them.
_AFRESH = (
    "Without the state, set_epoch() starts an epoch as if the run had always had this mix, which may repeat records "
    "of this epoch and of earlier ones, and pass over others. To change weights between epochs without that, give "
    "weights a list with those of each epoch so far, and then the new ones."
)


def write_mix_state(mixture: Mixture, plans: Sequence[Plans], epoch: int, position: Position) -> dict[str, Any]:
    place = {"epoch": epoch, "delivered": list(position), "plan": _fingerprint(plans, epoch) if any(position) else None}
    settings = [each.planner.saved(each.settings) | {"distinct": each.distinct} for each in plans]
    return {"version": plans[0].planner.version, **place, "mix": _identity(mixture), "settings": settings}


def read_mix_state(state: Mapping[str, Any], mixture: Mixture, plans: Sequence[Plans]) -> tuple[int, Position]:
    """The epoch, and the position in it."""
    planner_of(state)
    if "mix" not in state:
        refuse_changes(["one dataset (now a mix)"], _AFRESH)
    require_keys(state, ("epoch", "delivered", "plan", "settings"))
    _require_same_mix(state["mix"], mixture)
    epoch, position = state["epoch"], state["delivered"]
    if not all(isinstance(each, list | tuple) and len(each) == len(plans) for each in (position, state["settings"])):
        raise Error(f"The state needs {len(plans)} positions and settings. Pass it as it was saved.")
    changes = (changed_settings(then, now) for then, now in zip(state["settings"], plans, strict=True))
    refuse_changes(next(filter(None, changes), []), _AFRESH)
    require_count("The state's epoch", epoch, least=0)
    for delivered, each in zip(position, plans, strict=True):
        require_count("The state's count of delivered records", delivered, least=0)
        if delivered > each.rows_in(epoch):
            raise Error(
                f"The state has delivered {delivered} records of {each.rows_in(epoch)}. Pass it as it was saved."
            )
    if state["plan"] not in (None, _fingerprint(plans, epoch)):
        raise Error(
            "The state is a place in another plan: a store was built by other rules then, or on another day under a "
            f"template with a date. {way_to_the_earlier_store(mixture.datasets, state['mix']['data'])} {_AFRESH}"
        )
    return epoch, tuple(position)


def _fingerprint(plans: Sequence[Plans], epoch: int) -> str:
    return fingerprint([each.fingerprint(epoch) for each in plans])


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
