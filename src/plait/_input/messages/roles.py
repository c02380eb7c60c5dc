"""Who speaks in a message."""

from __future__ import annotations

from typing import Any

ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "observations", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
    "system": "system",
    "developer": "developer",
}


def role_of(turn: object) -> str | None:
    """None for anything but a message with a known role."""
    return ROLES.get(spelling_of(turn)) if isinstance(turn, dict) else None


def spelling_of(turn: dict[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from")).strip().lower()
