"""Tool calls as people store them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from plait._core.errors import Fault, show
from plait._input.limits import parse_cell
from plait._input.messages.blocks import without_nulls
from plait._input.messages.metadata import is_switched_off

Call = dict[str, Any]
"""In OpenAI's form: {"type": "function", "function": {"name": ..., "arguments": ...}}, and maybe an "id"."""

_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")


def read_calls(calls: object, field: str) -> list[Call]:
    """Read one call or a list of calls, as objects or as JSON text, into OpenAI's form."""
    calls = from_json_text(calls, field)
    if not calls:
        return []
    return [_call(call, field) for call in (calls if isinstance(calls, list | tuple) else [calls])]


def arguments_of(call: Call) -> Any:
    """Return a call's arguments, parsed if they are JSON text. The caller must check that they are an object."""
    given = call["function"]["arguments"]
    if not isinstance(given, str):
        return given
    try:
        return parse_cell(given) if given.strip() else {}
    except ValueError:
        return given


def answered_call(calls: Sequence[Call], result: Mapping[str, Any]) -> Call | None:
    """Find the call that a result answers: by its id, or else the first call of that name, since Gemini has no ids."""
    by_id = (call for call in calls if call.get("id") and call["id"] == result.get("tool_call_id"))
    by_name = (call for call in calls if call["function"].get("name") == result.get("name"))
    return next(by_id, None) or next(by_name, None)


def wrapped(function: Any) -> dict[str, Any]:
    """Wrap a schema or a call as OpenAI does: {"type": "function", "function": ...}."""
    return {"type": "function", "function": function}


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a schema or a call without OpenAI's wrapping."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def from_json_text(value: Any, field: str) -> Any:
    """Parse a value that is text, with None for blank text. Return any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        return parse_cell(value, field) if value.strip() else None
    except ValueError:
        raise Fault("wrong type", field, f"{show(value)} is not JSON", "Correct the record") from None


def _arguments_elsewhere(function: dict[str, Any], call: dict[str, Any], field: str) -> Any:
    """Find arguments under another key, and remove them from `function`. A call with only a name has none."""
    for key in _ARGUMENTS:
        if function.get(key) is not None:
            return function.pop(key)
        if call.get(key) is not None:
            return call[key]
    if unknown := [key for key, value in function.items() if value and key not in ("name", "id", "type")]:
        problem = f"the tool call has no arguments, but has {show(unknown)}"
        raise Fault("wrong type", field, problem, "Name its arguments 'arguments'")
    return {}


def _call(call: Any, field: str) -> Call:
    call = from_json_text(call, field)
    if not isinstance(call, dict) or not isinstance(function_of(call).get("name"), str):
        problem = f"a tool call is an object with a name and arguments, not {show(call)}"
        raise Fault("wrong type", field, problem, "Correct the record")
    if is_switched_off(call):
        raise Fault("unclear flag", field, "one call is switched off", "Switch off its whole message with map=")
    call = without_nulls(call)
    function = without_nulls(function_of(call))
    if function.get("arguments") is None:
        function["arguments"] = _arguments_elsewhere(function, call, field)
    if function_of(call) is not call:
        return call | {"type": call.get("type") or "function", "function": function}
    outer = {key: function.pop(key) for key in ("id", "type") if key in function}
    return outer | wrapped(function)
