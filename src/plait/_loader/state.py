"""A loader's saved state: where it is, and what it must be a loader of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait._core.errors import Error, require_count, show

VERSION = 1  # also stands for the planner's choices: a planner that makes other batches needs a new number


def write_state(identity: Mapping[str, Any], epoch: int, delivered: int) -> dict[str, Any]:
    return {"version": VERSION, "epoch": epoch, "delivered": delivered, **identity}


def read_state(state: Mapping[str, Any], identity: Mapping[str, Any], records: int) -> tuple[int, int]:
    """The epoch and the number of its records that were delivered."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise Error(f"{show(state)} is not a loader's state. Pass what state_dict() returned.")
    if state["version"] != VERSION:
        raise Error(
            f"The state has version {show(state['version'])}, and this plait reads version {VERSION}. "
            "Resume with the release that saved it, or start an epoch afresh with set_epoch()."
        )
    if missing := [name for name in ("epoch", "delivered", *identity) if name not in state]:
        raise Error(f"The state lacks {show(missing)}. Pass all that state_dict() returned.")
    if changes := _changes(state, identity):
        raise Error(
            f"The state was saved with {' and '.join(changes)}, so its position means nothing here. "
            "Restore that, or start an epoch afresh with set_epoch()."
        )
    require_count("The state's epoch", state["epoch"], least=0)
    require_count("The state's count of delivered records", state["delivered"], least=0)
    if state["delivered"] > records:
        raise Error(f"The state has delivered {state['delivered']} records of {records}. Pass it as it was saved.")
    return state["epoch"], state["delivered"]


def _changes(state: Mapping[str, Any], identity: Mapping[str, Any]) -> list[str]:
    words = {"data": "other data", "spec": "another spec"}
    return [
        words.get(name) or f"{name}={show(state[name])} (now {show(value)})"
        for name, value in identity.items()
        if state[name] != value
    ]
