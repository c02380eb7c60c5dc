"""Tool calls as people store them."""

from __future__ import annotations

from typing import Any

from plait._core.errors import Fault, show
from plait._input.limits import parse_cell
from plait._input.messages.flags import is_switched_off
from plait._input.messages.parts import without_nulls

Call = dict[str, Any]
"""In OpenAI's form: {"type": "function", "function": {"name": ..., "arguments": ...}}, and maybe an "id"."""

_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")


def read_calls(calls: object, field: str) -> list[Call]:
    """One call or a list, as objects or as JSON text."""
    calls = from_json_text(calls, field)
    if not calls:
        return []
    return [_call(call, field) for call in (calls if isinstance(calls, list | tuple) else [calls])]


def arguments_of(call: Call) -> Any:
    """Parsed, if they are JSON text. Only an object is sound."""
    given = call["function"]["arguments"]
    if not isinstance(given, str):
        return given
    try:
        return parse_cell(given) if given.strip() else {}
    except ValueError:
        return given


def wrapped(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """A schema or a call without its wrapping."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def from_json_text(value: Any, field: str) -> Any:
    """Text is parsed, and blank text is None. Anything else stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return parse_cell(value, field) if value.strip() else None
    except ValueError:
        raise Fault("wrong type", field, f"{show(value)} is not JSON", "Correct the record") from None


def _arguments_elsewhere(function: dict[str, Any], call: dict[str, Any], field: str) -> Any:
    """Takes them out of `function`. A call with nothing but a name has none."""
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
