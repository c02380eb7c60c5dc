"""A message's content as a list of blocks, which OpenAI, Anthropic, Gemini and Bedrock write. Some call them parts."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from plait._input.messages.images import IMAGE, image_in, join_parts, unread_keys_of
from plait._input.unread import is_filled

UNREAD_BLOCK = "plait: a block that is not read"
"""Under this key a message holds a block that cannot be read, such as a video. The message is then refused."""
IMAGES = "plait: the images in blocks"

TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text", "summary_text")
_SAYS_NOTHING = frozenset({"cachePoint", "thought", "thoughtSignature", "thought_signature"})
_KEYS_OF_A_TEXT = _SAYS_NOTHING | {"type", "text", "cache_control", "citations", "annotations", "logprobs"}


@dataclass
class Content:
    """The blocks of one message, sorted by kind. Calls and results are in OpenAI's form.

    Attributes:
        texts: Its texts, and `IMAGE` in the place of each image.
        keys: Keys to add to the message: its images, its blocks' unknown keys, and the first block that cannot be read.
    """

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, blocks: Sequence[Any]) -> Content:
        content = cls()
        for block in blocks:
            if not (isinstance(block, dict) and content.add(block)):
                content.keys.setdefault(UNREAD_BLOCK, [block])
        return content

    @property
    def text(self) -> str:
        return join_parts(self.texts)

    def add(self, given: dict[str, Any]) -> bool:
        """Add a block, and tell whether its kind is known."""
        block = without_nulls(given)
        kind = block.get("type")
        is_shown = self._add_image(block) or self._add_words(block, kind)
        return is_shown or self._add_call(given) or self._add_result(block) or _is_blank(block, kind)

    def _add_image(self, block: dict[str, Any]) -> bool:
        if (image := image_in(block)) is None:
            return False
        self.texts.append(IMAGE)
        self.keys.setdefault(IMAGES, []).append(image)
        self.keys |= unread_keys_of(block)
        return True

    def _add_words(self, block: dict[str, Any], kind: object) -> bool:
        text = block.get("text")
        if kind in _REASONING_TYPES and isinstance(thought := block.get(str(kind)) or text or "", str):
            self.thoughts.append(thought)
        elif isinstance(text, str) and kind in (None, *TEXT_TYPES):
            if block.get("thought") is True:
                self.thoughts.append(text)
            else:
                self.texts.append(text)
            self.keys |= {f"part.{key}": block[key] for key in block if key not in _KEYS_OF_A_TEXT}
        elif kind == "refusal" and isinstance(block.get("refusal"), str):
            self.texts.append(block["refusal"])
        elif isinstance(thought := _inside(block, "reasoningContent", "reasoningText", "text"), str):
            self.thoughts.append(thought)
        elif isinstance(guarded := _inside(block, "guardContent", "text", "text"), str):
            self.texts.append(guarded)
        else:
            return False
        return True

    def _add_call(self, block: dict[str, Any]) -> bool:
        if block.get("type") == "tool_use":  # Anthropic's
            call = as_call(block.get("id"), block.get("name"), block.get("input"))
        elif isinstance(inner := block.get("toolUse"), dict):  # Bedrock's
            call = as_call(inner.get("toolUseId"), inner.get("name"), inner.get("input"))
        elif isinstance(inner := block.get("functionCall") or block.get("function_call"), dict):  # Gemini's
            call = as_call(inner.get("id"), inner.get("name"), inner.get("args"))
        else:
            return False
        nulls = {key: None for key, value in block.items() if value is None}  # kept as a sign that Arrow added nulls
        self.calls.append(nulls | call)
        return True

    def _add_result(self, block: dict[str, Any]) -> bool:
        if block.get("type") == "tool_result":
            self.results.append(as_result(block.get("tool_use_id"), block.get("content")))
        elif isinstance(result := block.get("toolResult"), dict):
            self.results.append(as_result(result.get("toolUseId"), result.get("content")))
        elif isinstance(result := block.get("functionResponse") or block.get("function_response"), dict):
            media = {UNREAD_BLOCK: result["parts"]} if result.get("parts") else {}
            self.results.append(as_result(result.get("id"), result.get("response"), result.get("name")) | media)
        else:
            return False
        return True


def as_call(id: object, name: object, arguments: object) -> dict[str, Any]:
    """Return a tool call in OpenAI's form."""
    return without_nulls({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})


def as_result(id: object, output: object, name: object = None) -> dict[str, Any]:
    """Return a tool's message in OpenAI's form. An `output` that is a list holds blocks, and never data."""
    keys: dict[str, Any] = {}
    if isinstance(output, list | tuple):
        content = Content.of([_json_as_text(block) for block in output])
        output, keys = content.text, content.keys
    own = {"role": "tool", "content": "" if output is None else output, "tool_call_id": id, "name": name}
    return without_nulls(own) | keys


def without_nulls(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the keys whose value is None. Columnar formats give every object each key that any object has."""
    return {key: value for key, value in given.items() if value is not None}


def kind_of(block: object) -> object:
    """Return what to call a block in an error, such as "image"."""
    if not isinstance(block, dict):
        return block
    return block.get("type") or next((key for key, value in block.items() if is_filled(value)), block)


def _json_as_text(block: Any) -> Any:
    data = _inside(block, "json")  # Bedrock's
    return block if data is None else {"text": json.dumps(data, ensure_ascii=False, default=str)}


def _is_blank(block: dict[str, Any], kind: object) -> bool:
    """Tell whether a block has nothing to show: it marks a provider's cache, or holds encrypted reasoning."""
    is_redacted = kind == "redacted_thinking" or _inside(block, "reasoningContent", "redactedContent") is not None
    return is_redacted or (bool(block) and block.keys() <= _SAYS_NOTHING)


def _inside(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
