"""What a template shows of a tool's schema, found by changing one name at a time.

Searching for a parameter's name would not do: `type` or `name` stands in every rendering, shown or not.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from plait._core.errors import show
from plait._input.messages.schemas import Path, Tool, parameter_paths
from plait._input.messages.tools import function_of

_OTHER_NAME = "5829173640"


class ShownSchemas:
    """`render` gives a made-up chat with one tool, or nothing if the template refuses that."""

    def __init__(self, render: Callable[[Tool], str]) -> None:
        self._render = render
        self._lost_from_json = lru_cache(maxsize=4096)(self._lost)

    def lost_from(self, tool: Tool, text: str) -> str | None:
        """Words for the first thing that the template leaves out of this tool. `text` is a rendering that has it."""
        as_json = json.dumps(tool, ensure_ascii=False, default=str)
        return None if as_json in text else self._lost_from_json(as_json)

    def _lost(self, as_json: str) -> str | None:
        tool = json.loads(as_json)
        text = self._render(tool)
        for path in parameter_paths(tool):
            name = path[-1]
            renamed = self._render(_renamed(tool, path))
            if text and renamed and name and _mentions(name, renamed) >= _mentions(name, text):
                return f"the parameter {show(name)}"
        function = function_of(tool)
        if text and function.get("description"):
            function["description"] = _OTHER_NAME
            if _OTHER_NAME not in self._render(tool):
                return "the description"
        return None


def _renamed(value: Any, path: Path) -> Any:
    """A copy in which the last key of the path has another name."""
    step, *rest = path
    if not rest:
        return {_OTHER_NAME if key == step else key: inner for key, inner in value.items()}
    copy = value.copy()
    copy[step] = _renamed(value[step], tuple(rest))
    return copy


def _mentions(name: str, text: str) -> int:
    spellings = {name, json.dumps(name)[1:-1], json.dumps(name, ensure_ascii=False)[1:-1]}
    return sum(map(text.replace(_OTHER_NAME, "").count, spellings))
