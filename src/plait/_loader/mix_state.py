"""A loader's saved state on a mix. It has a position for each plan, and names what each dataset gives to an epoch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from plait._core.errors import Error, require_count, show
from plait._core.hashing import fingerprint
from plait._loader.plans import Plans
from plait._loader.state import AFRESH, changed_settings, planner_of, refuse_changes, require_keys
from plait._mix import Mixture
from plait._plan import Position


def write_mix_state(mixture: Mixture, plans: Sequence[Plans], epoch: int, position: Position) -> dict[str, Any]:
    place = {"epoch": epoch, "delivered": list(position), "plan": _fingerprint(plans, epoch) if any(position) else None}
    settings = [each.planner.saved(each.settings) | {"distinct": each.distinct} for each in plans]
    return {"version": plans[0].planner.version, **place, "mix": _identity(mixture), "settings": settings}


def read_mix_state(state: Mapping[str, Any], mixture: Mixture, plans: Sequence[Plans]) -> tuple[int, Position]:
    """The epoch, and the position in it."""
    planner_of(state)
    if "mix" not in state:
        refuse_changes(["one dataset (now a mix)"])
    require_keys(state, ("epoch", "delivered", "plan", "settings"))
    refuse_changes(list(_changes(state["mix"], _identity(mixture))))
    epoch, position = state["epoch"], state["delivered"]
    if not all(isinstance(each, list | tuple) and len(each) == len(plans) for each in (position, state["settings"])):
        raise Error(f"The state needs {len(plans)} positions and settings. Pass it as it was saved.")
    changes = (changed_settings(then, now) for then, now in zip(state["settings"], plans, strict=True))
    refuse_changes(next(filter(None, changes), []))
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
            f"template with a date. Resume on those stores with plait.load, or {AFRESH}."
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


def _changes(then: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    require_keys(then, list(now))
    if then["names"] != now["names"]:
        yield f"the datasets {show(then['names'])} (now {show(now['names'])})"
        return
    for key, words in {"data": "other data", "spec": "another spec"}.items():
        if changed := [name for name, old, new in zip(now["names"], then[key], now[key], strict=True) if old != new]:
            yield f"{words} in {show(changed)}"
            return
    yield from (
        f"{key}={show(then[key])} (now {show(now[key])})" for key in ("by", "separate") if then[key] != now[key]
    )
    if then["quotas"] != now["quotas"]:
        yield "other weights, another temperature or another size"
