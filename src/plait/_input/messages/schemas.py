"""Tools' schemas as people store them, and the names that they declare."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from plait._core.errors import Fault, show
from plait._input.messages.tools import from_json_text, function_of, wrapped

Tool = dict[str, Any]
Path = tuple[Any, ...]
"""The keys and indices that lead to a value in a schema."""

_OTHER_PARAMETERS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_PARAMETERS = ("parameters", "parameter_definitions", "arguments", "params", "inputs")
# These keys hold data, in which null is a value.
_VALUES = ("default", "const", "example", "examples", "enum", "input_examples")
_SUBSCHEMAS = ("items", "anyOf", "oneOf", "allOf", "any_of", "prefixItems", "additionalProperties")


def read_tools(tools: object, field: str) -> list[Tool] | None:
    """Read a record's tools, or return None if it has none. A provider's own schemas get OpenAI's chat form.

    Data sets often hold the tools as JSON text, since their schemas differ from record to record.
    """
    tools = from_json_text(tools, field)
    if not tools:
        return None
    if isinstance(tools, dict):
        tools = [tools]
    elif isinstance(tools, list | tuple):
        tools = [from_json_text(tool, field) for tool in tools]
    if not (isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools)):
        raise Fault("wrong type", field, f"tools are a list of JSON schemas, not {show(tools)}", "Correct the record")
    return [own for tool in tools for own in _standard(_without_added_nulls(tool))] or None


def name_of(tool: Tool) -> str:
    """Return a tool's name. A provider's built-in tool has none, so its type or its one key serves."""
    function = function_of(tool)
    return str(function.get("name") or function.get("type") or next(iter(function), ""))


def parameter_paths(tool: Tool) -> Iterator[Path]:
    """Yield the path of each parameter, at any depth. A path ends on the parameter's name."""
    function = function_of(tool)
    start = () if function is tool else ("function",)
    for key in _PARAMETERS:
        parameters = function.get(key)
        if isinstance(parameters, dict) and not _is_schema(parameters):  # as xLAM and Cohere write them
            yield from ((*start, key, name) for name in parameters)
        else:
            yield from _property_paths(parameters, (*start, key))


def _is_schema(parameters: dict[str, Any]) -> bool:
    """Tell a JSON Schema from a plain mapping of parameters' names to their descriptions."""
    return "properties" in parameters or not all(isinstance(each, dict) for each in parameters.values())


def _property_paths(schema: Any, path: Path) -> Iterator[Path]:
    if isinstance(schema, list):
        for number, inner in enumerate(schema):
            yield from _property_paths(inner, (*path, number))
    elif isinstance(schema, dict):
        if isinstance(schema.get("properties"), dict):
            for name, inner in schema["properties"].items():
                yield (*path, "properties", name)
                yield from _property_paths(inner, (*path, "properties", name))
        for key in _SUBSCHEMAS:
            yield from _property_paths(schema.get(key), (*path, key))


def _standard(tool: Tool) -> list[Tool]:
    """Return the tools that one entry declares, with a provider's own schemas in OpenAI's chat form."""
    declarations = tool.get("functionDeclarations") or tool.get("function_declarations")
    if isinstance(declarations, list) and all(isinstance(each, dict) for each in declarations):  # Gemini's
        built_in = [{key: value} for key, value in tool.items() if value is not declarations]
        return [*(_from_provider(_with_json_types(each)) for each in declarations), *built_in]
    if tool.keys() == {"cachePoint"}:  # Bedrock's
        return []
    if isinstance(tool.get("toolSpec"), dict):  # Bedrock's
        return [_from_provider(tool["toolSpec"])]
    is_flat = tool.get("type") == "function" and "name" in tool and "function" not in tool  # as in Responses
    return [_from_provider(tool) if is_flat or not tool.keys().isdisjoint(_OTHER_PARAMETERS) else tool]


def _from_provider(tool: Tool) -> Tool:
    function = {}
    for key, value in tool.items():
        if key in _OTHER_PARAMETERS:
            function["parameters"] = value["json"] if isinstance(value, dict) and value.keys() == {"json"} else value
        elif key not in ("type", "cache_control"):
            function[key] = value
    return wrapped(function)


def _with_json_types(schema: Any) -> Any:
    """Put the names of types in lower case. Gemini writes "STRING" where JSON Schema has "string"."""
    if isinstance(schema, list):
        return list(map(_with_json_types, schema))
    if not isinstance(schema, dict):
        return schema
    inner = {key: value if key in _VALUES else _with_json_types(value) for key, value in schema.items()}
    return inner | {"type": schema["type"].lower()} if isinstance(schema.get("type"), str) else inner


def _without_added_nulls(tool: Tool) -> Tool:
    """Remove the nulls that Arrow added for other schemas' keys. A null default stays if it is the only kind."""
    cleaned = _without_nulls(tool, spared=("default", "const"))
    return tool if cleaned == tool else _without_nulls(tool, spared=())


def _without_nulls(schema: Any, spared: tuple[str, ...]) -> Any:
    if isinstance(schema, list | tuple):
        return [_without_nulls(inner, spared) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: value for key, value in schema.items() if value is not None or key in spared}
    return {key: value if key in _VALUES else _without_nulls(value, spared) for key, value in kept.items()}
