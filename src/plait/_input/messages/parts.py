"""Content that comes as a list of parts, as OpenAI, Anthropic, Gemini and Bedrock write it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from plait._input.unread import is_filled

UNREAD_PART = "plait: a part that is not read"
"""Under this key a message holds a part, such as an image, for which it is to be refused."""

TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text", "summary_text")
_SAYS_NOTHING = frozenset({"cachePoint", "thought", "thoughtSignature", "thought_signature"})
_KEYS_OF_A_TEXT = _SAYS_NOTHING | {"type", "text", "cache_control", "citations", "annotations", "logprobs"}


@dataclass
class Content:
    """The parts of one message, sorted by kind. Calls and results are in OpenAI's form.

    Attributes:
        keys: What the message gains: the other keys of its text parts, and a part that is not read.
    """

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Sequence[Any]) -> Content:
        content = cls()
        for part in parts:
            if not (isinstance(part, dict) and content._add(part)):
                content.keys.setdefault(UNREAD_PART, [part])
        return content

    def _add(self, given: dict[str, Any]) -> bool:
        """False for a part of no known kind."""
        part = without_nulls(given)
        kind = part.get("type")
        return self._add_words(part, kind) or self._add_call(given) or self._add_result(part) or _is_blank(part, kind)

    def _add_words(self, part: dict[str, Any], kind: object) -> bool:
        text = part.get("text")
        if kind in _REASONING_TYPES and isinstance(thought := part.get(str(kind)) or text or "", str):
            self.thoughts.append(thought)
        elif isinstance(text, str) and kind in (None, *TEXT_TYPES):
            (self.thoughts if part.get("thought") is True else self.texts).append(text)
            self.keys |= {f"part.{key}": part[key] for key in part if key not in _KEYS_OF_A_TEXT}
        elif kind == "refusal" and isinstance(part.get("refusal"), str):
            self.texts.append(part["refusal"])
        elif isinstance(thought := _inside(part, "reasoningContent", "reasoningText", "text"), str):
            self.thoughts.append(thought)
        elif isinstance(guarded := _inside(part, "guardContent", "text", "text"), str):
            self.texts.append(guarded)
        else:
            return False
        return True

    def _add_call(self, part: dict[str, Any]) -> bool:
        if part.get("type") == "tool_use":
            call, id_key, arguments_key = part, "id", "input"
        elif isinstance(call := part.get("toolUse"), dict):  # type: ignore[assignment]
            id_key, arguments_key = "toolUseId", "input"
        elif isinstance(call := part.get("functionCall") or part.get("function_call"), dict):  # type: ignore[assignment]
            id_key, arguments_key = "id", "args"
        else:
            return False
        nulls = {key: None for key, value in part.items() if value is None}  # they show that it lay in a table
        self.calls.append(nulls | as_call(call.get(id_key), call.get("name"), call.get(arguments_key)))
        return True

    def _add_result(self, part: dict[str, Any]) -> bool:
        if part.get("type") == "tool_result":
            self.results.append(as_result(part.get("tool_use_id"), part.get("content")))
        elif isinstance(result := part.get("toolResult"), dict):
            self.results.append(as_result(result.get("toolUseId"), result.get("content")))
        elif isinstance(result := part.get("functionResponse") or part.get("function_response"), dict):
            media = {UNREAD_PART: result["parts"]} if result.get("parts") else {}
            self.results.append(as_result(result.get("id"), result.get("response"), result.get("name")) | media)
        else:
            return False
        return True


def as_call(id: object, name: object, arguments: object) -> dict[str, Any]:
    return without_nulls({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})


def as_result(id: object, output: object, name: object = None) -> dict[str, Any]:
    """A tool's message. A list is parts here, and never data."""
    keys: dict[str, Any] = {}
    if isinstance(output, list | tuple):
        content = Content.of([_json_as_text(part) for part in output])
        output, keys = "".join(content.texts), content.keys
    own = {"role": "tool", "content": "" if output is None else output, "tool_call_id": id, "name": name}
    return without_nulls(own) | keys


def without_nulls(given: dict[str, Any]) -> dict[str, Any]:
    """Columnar formats give every object each key that any object has."""
    return {key: value for key, value in given.items() if value is not None}


def kind_of(part: object) -> object:
    """What to call a part in a message to the user."""
    if not isinstance(part, dict):
        return part
    return part.get("type") or next((key for key, value in part.items() if is_filled(value)), part)


def _json_as_text(part: Any) -> Any:
    data = _inside(part, "json")  # Bedrock's
    return part if data is None else {"text": json.dumps(data, ensure_ascii=False, default=str)}


def _is_blank(part: dict[str, Any], kind: object) -> bool:
    """Marks for a provider's cache, and reasoning that only the provider can decrypt."""
    is_redacted = kind == "redacted_thinking" or _inside(part, "reasoningContent", "redactedContent") is not None
    return is_redacted or (bool(part) and part.keys() <= _SAYS_NOTHING)


def _inside(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
