"""Tools and tool calls as people store them."""

from __future__ import annotations

from typing import Any

from plait._core.errors import Fault, show
from plait._core.limits import parse_cell
from plait._core.notes import Note

Call = dict[str, Any]
"""In OpenAI's form: {"type": "function", "function": {"name": ..., "arguments": ...}}, and maybe an "id"."""

_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")
FILLER_NULLS = Note(
    "a tool call or a schema has nulls that Arrow seems to have added",
    "Pass the Parquet file or the datasets.Dataset itself, whose types tell them from real nulls",
)


def read_tools(tools: object, field: str, notes: list[Note]) -> list[dict[str, Any]] | None:
    """Data sets often hold the tools as JSON text, since their schemas differ from row to row."""
    tools = from_json_text(tools, field)
    if not tools:
        return None
    if isinstance(tools, dict) or (isinstance(tools, list | tuple) and any(isinstance(tool, str) for tool in tools)):
        tools = [tools] if isinstance(tools, dict) else [from_json_text(tool, field) for tool in tools]
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools)):
        raise Fault("wrong type", field, f"tools are a list of JSON schemas, not {show(tools)}", "Correct the record")
    schemas = (function_of(tool).get("parameters") for tool in tools)
    properties = (schema.get("properties") for schema in schemas if isinstance(schema, dict))
    if any(isinstance(each, dict) and None in each.values() for each in properties):  # no schema may be null
        notes.append(FILLER_NULLS)
    return list(tools)


def read_calls(calls: object, field: str) -> list[Call]:
    """One call or a list, as objects or as JSON text."""
    calls = from_json_text(calls, field)
    if not calls:
        return []
    return [_call(call, field) for call in (calls if isinstance(calls, list | tuple) else [calls])]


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


def has_null(value: Any) -> bool:
    """Whether an object in it has a null for a value."""
    if isinstance(value, dict):
        return any(inner is None or has_null(inner) for inner in value.values())
    return isinstance(value, list | tuple) and any(map(has_null, value))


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
    function = dict(function_of(call))
    if function.get("arguments") is None:
        function["arguments"] = _arguments_elsewhere(function, call, field)
    if function_of(call) is not call:
        return call | {"type": call.get("type") or "function", "function": function}
    outer = {key: function.pop(key) for key in ("id", "type") if key in function}
    return outer | wrapped(function)
