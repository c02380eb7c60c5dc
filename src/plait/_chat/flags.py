"""The keys by which a message says whether it is to be learnt."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait._core.unread import is_filled

# Each flag, and the value by which it switches a turn off.
FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss", "loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable"), False),
    "masked": True,
}
WEIGHTS = ("weight", "loss_weight", "loss_scale")
_TRUTH = {**dict.fromkeys(("true", "yes", "1", "1.0"), True), **dict.fromkeys(("false", "no", "0", "0.0"), False)}


def switches(turn: Mapping[str, Any]) -> dict[str, bool]:
    """Each of the turn's flags that is plainly on or off, and whether it is on."""
    values = {flag: _TRUTH.get(str(turn[flag]).strip().lower()) for flag in FLAGS if is_filled(turn.get(flag))}
    found = {flag: value != FLAGS[flag] for flag, value in values.items() if value is not None}
    if isinstance(turn.get("label"), bool):  # any other label may be a class
        found["label"] = turn["label"]
    return found


def is_switched_off(turn: Mapping[str, Any]) -> bool:
    return not all(switches(turn).values())
