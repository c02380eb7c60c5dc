"""The keys by which a message says whether it is to be learnt, and whether it is whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait._core.errors import Fault
from plait._input.unread import is_filled

# Each flag, and the value by which it switches a turn off.
FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss", "loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable"), False),
    "masked": True,
}
WEIGHTS = ("weight", "loss_weight", "loss_scale")
_TRUTH = {**dict.fromkeys(("true", "yes", "1", "1.0"), True), **dict.fromkeys(("false", "no", "0", "0.0"), False)}
# Under these keys, providers and servers say why an answer ended. The values are those of one that was broken off.
END_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason", "status")
_BROKEN_OFF = frozenset(
    {"length", "model_length", "max_tokens", "model_context_window_exceeded", "pause_turn"}
    | {"incomplete", "in_progress", "failed", "cancelled", "abort", "error", "malformed_function_call"}
    | {"content_filter", "content_filtered", "guardrail_intervened", "refusal"}
    | {"safety", "recitation", "prohibited_content", "blocklist", "spii"}
)


def switches(turn: Mapping[str, Any]) -> dict[str, bool]:
    """Each of the turn's flags that is plainly on or off, and whether it is on."""
    values = {flag: _TRUTH.get(str(turn[flag]).strip().lower()) for flag in FLAGS if is_filled(turn.get(flag))}
    found = {flag: value != FLAGS[flag] for flag, value in values.items() if value is not None}
    if isinstance(turn.get("label"), bool):  # any other label may be a class
        found["label"] = turn["label"]
    return found


def is_switched_off(turn: Mapping[str, Any]) -> bool:
    return not all(switches(turn).values())


def refuse_broken_off(key: str, value: object, field: str, other_cure: str) -> None:
    if key in END_KEYS and isinstance(value, str) and value.lower() in _BROKEN_OFF:
        problem = f"the answer was broken off, as its {key!r} is {value!r}, and would teach the model to stop there"
        raise Fault("incomplete answer", field, problem, f"Skip such records with on_error='skip', or {other_cure}")
