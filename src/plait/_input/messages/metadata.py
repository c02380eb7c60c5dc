"""A message's keys besides its content: who speaks, whether the message is to be learnt, and whether it is whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait._core.errors import Fault
from plait._input.unread import is_filled

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "observations", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
    "system": "system",
    "developer": "developer",
}

# Each flag, and the value by which it switches a turn off.
FLAGS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss", "loss_mask"), False),
    **dict.fromkeys(("train", "training", "trainable"), False),
    "masked": True,
}
WEIGHTS = ("weight", "loss_weight", "loss_scale")
_TRUTH = {**dict.fromkeys(("true", "yes", "1", "1.0"), True), **dict.fromkeys(("false", "no", "0", "0.0"), False)}
# Under these keys, providers and servers say why an answer ended. `_BROKEN_OFF` has the reasons for an early end.
END_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason", "status")
_BROKEN_OFF = frozenset(
    {"length", "model_length", "max_tokens", "model_context_window_exceeded", "pause_turn"}
    | {"incomplete", "in_progress", "failed", "cancelled", "abort", "error", "malformed_function_call"}
    | {"content_filter", "content_filtered", "guardrail_intervened", "refusal"}
    | {"safety", "recitation", "prohibited_content", "blocklist", "spii"}
)


def role_of(turn: object) -> str | None:
    """Return a message's standard role, such as "assistant" for "gpt". Return None if it has no known role."""
    return ROLES.get(spelling_of(turn)) if isinstance(turn, dict) else None


def spelling_of(turn: dict[str, Any]) -> str:
    """Return a message's role as the file spells it, in lower case."""
    return str(turn.get("role") or turn.get("from")).strip().lower()


def switches(turn: Mapping[str, Any]) -> dict[str, bool]:
    """Map each flag that is plainly on or off to whether the turn is learnt: {"weight": 0} gives {"weight": False}."""
    values = {flag: _TRUTH.get(str(turn[flag]).strip().lower()) for flag in FLAGS if is_filled(turn.get(flag))}
    found = {flag: value != FLAGS[flag] for flag, value in values.items() if value is not None}
    if isinstance(turn.get("label"), bool):  # any other label may be a class
        found["label"] = turn["label"]
    return found


def is_switched_off(turn: Mapping[str, Any]) -> bool:
    return not all(switches(turn).values())


def refuse_broken_off(key: str, value: object, field: str, other_cure: str) -> None:
    """Refuse an answer if `key` and `value` say that it was broken off, as `finish_reason: length` does."""
    if key in END_KEYS and isinstance(value, str) and value.lower() in _BROKEN_OFF:
        problem = f"the answer was broken off, as its {key!r} is {value!r}, and would teach the model to stop there"
        raise Fault("incomplete answer", field, problem, f"Skip such records with on_error='skip', or {other_cure}")
