"""Conversations as people save them, brought into the form that chat templates take."""

from __future__ import annotations

import json
from typing import Any

from plait._core.errors import Fault, show, suggest

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}


def read_messages(conversation: object, field: str) -> list[Message]:
    """`role`/`content` or `from`/`value` objects, as messages with a known role and text content."""
    if isinstance(conversation, str) and conversation.lstrip().startswith("["):  # as a table's cell holds it
        conversation = _parsed(conversation, field)
    if not isinstance(conversation, list | tuple) or not conversation:
        problem = f"a conversation is a list of messages, not {show(conversation)}"
        raise Fault("wrong type", field, problem, "Write [{'role': 'user', 'content': ...}, ...]")
    return [_message(turn, f"{field}[{number}]") for number, turn in enumerate(conversation)]


def read_tools(tools: object, field: str) -> list[Any] | None:
    """Data sets often hold the tools as JSON text, since their schemas differ from row to row."""
    tools = _parsed(tools, field) if tools and isinstance(tools, str) else tools
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise Fault("wrong type", field, f"tools are a list of JSON schemas, not {show(tools)}", "Correct the record")
    return tools if isinstance(tools, list) and tools else None


def _message(turn: object, field: str) -> Message:
    if not isinstance(turn, dict) or not turn.keys() & {"role", "from"}:
        problem = f"a message is an object with a role, not {show(turn)}"
        raise Fault("wrong type", field, problem, "Give it 'role' and 'content', or 'from' and 'value'")
    # Columnar formats give every message each key that any message has.
    message = {key: value for key, value in turn.items() if value is not None}
    spelling = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if spelling not in _ROLES:
        raise Fault("unknown role", field, f"the role {show(spelling)} is unknown", suggest(spelling, _ROLES))
    content = message.pop("content", message.pop("value", None))
    if spelling == "function_call":
        content, message["tool_calls"] = None, [{"type": "function", "function": _parsed(content, field)}]
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    elif content is None:
        content = ""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        problem = f"a message's content is text, not {show(content)}"
        raise Fault("wrong type", field, problem, "Give it a string under 'content' or 'value'")
    return {"role": _ROLES[spelling], "content": content, **message}


def _parsed(text: Any, field: str) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        raise Fault("wrong type", field, f"{show(text)} is not JSON", "Correct the record") from None
