"""The nulls that Arrow adds to a tool call's arguments, in records that have left their table.

Arrow gives every object all the keys of its column. A table's types tell those nulls from real ones, but a record that
`datasets` hands out, or writes to JSON, has no types. The tool's schema may then tell the two apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._core.errors import Fault, show
from plait._input.messages.schemas import Tool
from plait._input.messages.tools import function_of

_CURE = (
    "Pass the Parquet file or the datasets.Dataset itself, whose types tell the two apart, "
    "or hold the arguments as JSON text"
)


def without_added_nulls(turns: list[Any], tools: Sequence[Tool] | None, field: str) -> list[Any]:
    """Remove the added nulls from the calls' arguments. Arguments that are JSON text have only real nulls."""
    doubtful = [number for number, turn in enumerate(turns) if any(map(_has_null, map(_arguments, _calls(turn))))]
    if not doubtful or not _came_from_a_table(turns):
        return turns
    schemas = {str(function.get("name")): function.get("parameters") for function in map(function_of, tools or ())}
    turns = list(turns)
    for number in doubtful:
        calls = [_cleaned_call(call, schemas, f"{field}[{number}]") for call in turns[number]["tool_calls"]]
        turns[number] = turns[number] | {"tool_calls": calls}
    return turns


def _calls(turn: Any) -> list[dict[str, Any]]:
    calls = turn.get("tool_calls") if isinstance(turn, dict) else None
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list | tuple) else []


def _arguments(call: dict[str, Any]) -> Any:
    return function_of(call).get("arguments")


def _has_null(value: Any) -> bool:
    """Tell whether any object within the value has a null."""
    if isinstance(value, dict):
        return any(inner is None or _has_null(inner) for inner in value.values())
    return isinstance(value, list | tuple) and any(map(_has_null, value))


def _came_from_a_table(turns: list[Any]) -> bool:
    """Tell whether messages or calls have nulls too. A null `content` does not count, since OpenAI writes that."""
    objects = [each for turn in turns if isinstance(turn, dict) for each in (turn, *_calls(turn))]
    return any(value is None and key != "content" for each in objects for key, value in each.items())


def _cleaned_call(call: Any, schemas: dict[str, Any], field: str) -> Any:
    if not isinstance(call, dict):
        return call
    function = function_of(call)
    cleaned = function | {"arguments": _cleaned(_arguments(call), schemas.get(str(function.get("name"))), field)}
    return cleaned if function is call else call | {"function": cleaned}


def _cleaned(value: Any, schema: Any, field: str) -> Any:
    """Remove the nulls that the schema rules out. Refuse a null that it allows, which may be real or added."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list | tuple):
        return [_cleaned(inner, schema.get("items"), field) for inner in value]
    if not isinstance(value, dict):
        return value
    declared = schema["properties"] if isinstance(schema.get("properties"), dict) else None
    for name, inner in value.items():
        if inner is None and (declared is None or (name in declared and _may_be_null(declared[name]))):
            problem = f"a tool call's argument {show(name)} is null, which may be meant or may have been added by Arrow"
            raise Fault("doubtful null", field, problem, _CURE)
    kept = {name: inner for name, inner in value.items() if inner is not None}
    return {name: _cleaned(inner, (declared or {}).get(name), field) for name, inner in kept.items()}


def _may_be_null(schema: Any) -> bool:
    types = schema.get("type") if isinstance(schema, dict) else None
    return not isinstance(types, str | list) or "null" in types or bool(schema.get("nullable"))
