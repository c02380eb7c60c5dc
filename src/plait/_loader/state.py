"""A loader's saved state: where it is, and what it must be a loader of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from plait._core.errors import Error, require_count, show
from plait._dataset import load
from plait._dataset.succession import find_predecessor
from plait._loader.plans import Plans

VERSION = 1  # also stands for the planner's choices: a planner that makes other batches needs a new number
_AFRESH = "start an epoch afresh with set_epoch()"


def write_state(plans: Plans, epoch: int, delivered: int) -> dict[str, Any]:
    """An epoch's start is the same place in any plan, so a state from there names none."""
    place = {"epoch": epoch, "delivered": delivered, "plan": plans.fingerprint(epoch) if delivered else None}
    date = {"date": plans.data._date} if plans.data._date else {}
    return {"version": VERSION, **place, **_identity(plans), **date}


def read_state(state: Mapping[str, Any], plans: Plans) -> tuple[int, int]:
    """The epoch and the number of its records that were delivered."""
    identity, records = _identity(plans), len(plans.data)
    if not isinstance(state, Mapping) or "version" not in state:
        raise Error(f"{show(state)} is not a loader's state. Pass what state_dict() returned.")
    if state["version"] != VERSION:
        raise Error(
            f"The state has version {show(state['version'])}, and this plait reads version {VERSION}. "
            f"Resume with the release that saved it, or {_AFRESH}."
        )
    if missing := [name for name in ("epoch", "delivered", *identity) if name not in state]:
        raise Error(f"The state lacks {show(missing)}. Pass all that state_dict() returned.")
    if changes := _changes(state, plans):
        raise Error(
            f"The state was saved with {' and '.join(changes)}, so its position means nothing here. "
            f"Restore that, or {_AFRESH}."
        )
    require_count("The state's epoch", state["epoch"], least=0)
    require_count("The state's count of delivered records", state["delivered"], least=0)
    if not _is_in_the_same_plan(state, plans):
        raise _other_plan(state, plans)
    if state["delivered"] > records:
        raise Error(f"The state has delivered {state['delivered']} records of {records}. Pass it as it was saved.")
    return state["epoch"], state["delivered"]


def _identity(plans: Plans) -> dict[str, Any]:
    return {**plans.data._fingerprints, **asdict(plans.settings), "distinct": plans.distinct}


def _changes(state: Mapping[str, Any], plans: Plans) -> list[str]:
    words = {"data": "other data", "spec": "another spec"}
    earlier = plans.data._predecessor["fingerprints"] if plans.data._predecessor else {}
    return [
        words.get(name) or f"{name}={show(state[name])} (now {show(value)})"
        for name, value in _identity(plans).items()
        if state[name] not in (value, earlier.get(name, value))
    ]


def _is_in_the_same_plan(state: Mapping[str, Any], plans: Plans) -> bool:
    """A state from revision 1 does not name its plan, so the old store tells, or else what the new one knows."""
    if "plan" in state:
        return state["plan"] is None or state["plan"] == plans.fingerprint(state["epoch"])
    predecessor, epoch = plans.data._predecessor, state["epoch"]
    if not (predecessor and predecessor["change"]):
        return True
    if earlier := find_predecessor(plans.data.path, predecessor):
        return Plans(load(earlier), plans.settings, plans.distinct).fingerprint(epoch) == plans.fingerprint(epoch)
    return predecessor["change"] == "tokens" and not (plans.settings.needs_lengths or plans.distinct)


def _other_plan(state: Mapping[str, Any], plans: Plans) -> Error:
    data, day = plans.data, state.get("date")
    earlier = find_predecessor(data.path, data._predecessor) if data._predecessor else None
    if day and day != data._date:
        cause = f"the chat template printed the date {show(day)} then"
        cure = f"Prepare the data with date={show(day)} in its recipe or Chat"
    else:
        cause = "the store was built by other rules then, and the records' lengths or number may differ"
        cure = f"Resume on that store, with plait.load({str(earlier)!r})"
        cure = cure if earlier else "Resume on that store with plait.load, if you still have it"
    return Error(f"The state is a place in another plan: {cause}. {cure}, or {_AFRESH}.")
