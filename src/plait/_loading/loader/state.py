"""A loader's saved state: where it is, and what it must be a loader of."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from plait._core.arguments import require_count
from plait._core.errors import Error, show
from plait._loading.loader.identity import differences, knows_states_without_a_plan, way_to_the_earlier_store
from plait._loading.loader.plans import Plans
from plait._loading.planner import NEWEST_PLANNER, PLANNERS, Planner, settings_in

AFRESH = "Without the state, set_epoch() starts an epoch from its beginning, which repeats what the run saw of it."
_ALWAYS = ("epoch", "delivered", "data", "spec", "distinct")  # beside the planner's own settings


def write_state(plans: Plans, epoch: int, delivered: int) -> dict[str, Any]:
    """An epoch's start is the same place in any plan, so a state from there names none."""
    place = {"epoch": epoch, "delivered": delivered, "plan": plans.fingerprint(epoch) if delivered else None}
    identity = {**plans.records.fingerprints, **plans.planner.saved(plans.settings), "distinct": plans.distinct}
    date = {"date": plans.records.date} if plans.records.date else {}
    return {"version": plans.planner.version, **place, **identity, **date}


def read_state(state: Mapping[str, Any], plans: Plans) -> tuple[Plans, int, int]:
    """The plans by the state's own planner, the epoch, and the number of its rows that were delivered."""
    planner = planner_of(state)
    if "mix" in state:
        refuse_changes(["a mix (now one dataset)"])
    require_keys(state, (*_ALWAYS, *planner.settings))
    if changes := differences(state, plans.records):
        cure = way_to_the_earlier_store([plans.records], [state["data"]])
        refuse_changes(changes + changed_settings(state, plans), f"{cure} {AFRESH}")
    refuse_changes(changed_settings(state, plans))
    require_count("The state's epoch", state["epoch"], least=0)
    require_count("The state's count of delivered records", state["delivered"], least=0)
    if planner is not plans.planner:
        plans = Plans(plans.records, plans.settings, plans.distinct, planner)
    if not _is_in_the_same_plan(state, plans):
        raise _other_plan(state, plans)
    if state["delivered"] > (rows := plans.rows_in(state["epoch"])):
        raise Error(f"The state has delivered {state['delivered']} records of {rows}. Pass it as it was saved.")
    return plans, state["epoch"], state["delivered"]


@contextmanager
def as_saved() -> Iterator[None]:
    """Around the reading of a state, any part of which may have another type by now."""
    try:
        yield
    except Error:
        raise
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise Error(f"The state is damaged ({error!r}). Pass it as it was saved. {AFRESH}") from error


def planner_of(state: Mapping[str, Any]) -> Planner:
    if not isinstance(state, Mapping) or "version" not in state:
        raise Error(f"{show(state)} is not a loader's state. Pass what state_dict() returned.")
    planner = next((each for each in PLANNERS.values() if each.version == state["version"]), None)
    if planner is None:
        raise Error(
            f"The state has version {show(state['version'])}, and this plait reads version {NEWEST_PLANNER.version}. "
            f"Resume with the release that saved it. {AFRESH}"
        )
    return planner


def require_keys(state: Mapping[str, Any], names: Sequence[str]) -> None:
    if missing := [name for name in names if not isinstance(state, Mapping) or name not in state]:
        raise Error(f"The state lacks {show(missing)}. Pass all that state_dict() returned.")


def refuse_changes(changes: Sequence[str], other_cure: str = AFRESH) -> None:
    if changes:
        raise Error(
            f"The state was saved with {' and '.join(changes)}, so its position means nothing here. "
            f"Restore that. {other_cure}"
        )


def changed_settings(state: Mapping[str, Any], plans: Plans) -> list[str]:
    require_keys(state, ["distinct"])
    then = vars(settings_in(state)) | {"distinct": state["distinct"]}
    now = vars(plans.settings) | {"distinct": plans.distinct}
    return [f"{name}={show(then[name])} (now {show(now[name])})" for name in now if then[name] != now[name]]


def _is_in_the_same_plan(state: Mapping[str, Any], plans: Plans) -> bool:
    if "plan" not in state:
        return not state["delivered"] or knows_states_without_a_plan(plans.records)
    return state["plan"] is None or state["plan"] == plans.fingerprint(state["epoch"])


def _other_plan(state: Mapping[str, Any], plans: Plans) -> Error:
    day = state.get("date")
    if day and day != plans.records.date:
        cause = f"the chat template printed the date {show(day)} then"
        cure = f"Prepare the data with date={show(day)} in its recipe or Chat."
    else:
        cause = "the store was built by other rules then, and the records' lengths or number may differ"
        cure = way_to_the_earlier_store([plans.records], [state["data"]])
    return Error(f"The state is a place in another plan: {cause}. {cure} {AFRESH}")
