"""Conversations as people save them, brought into one form."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from plait._core.errors import Fault, not_among, show
from plait._input.messages.flags import WEIGHTS, switches
from plait._input.messages.nulls import without_added_nulls
from plait._input.messages.parts import TEXT_TYPES, UNREAD_PART, Content, kind_of
from plait._input.messages.providers import PARTS_REASONING, REASONING_KEYS, standard_turns
from plait._input.messages.roles import ROLES, spelling_of
from plait._input.messages.schemas import Tool
from plait._input.messages.tools import Call, from_json_text, read_calls

IN_PROMPT = "plait: in the prompt"
"""An adapter sets this key on the messages that come before a completion."""

INLINE_CALL, INLINE_RESULT = "<tool_call>", "<tool_response>"  # as data in Hermes's format has them in its texts

_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "input_file")
_THOUGHT_BEFORE_A_CALL = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


class Message(NamedTuple):
    """`extras` are the keys that only a template may know, such as `name`. `reasoning_keys` are those it came under."""

    role: str
    text: str
    reasoning: str | None = None
    calls: Sequence[Call] = ()
    extras: Mapping[str, Any] = {}
    reasoning_keys: Sequence[str] = ()
    switched_off: bool = False
    in_prompt: bool = False
    switched_on: bool = False

    @property
    def is_learnt(self) -> bool:
        return self.role == "assistant" and not (self.switched_off or self.in_prompt)

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")


def read_messages(conversation: object, field: str, tools: Sequence[Tool] | None) -> list[Message]:
    """From `role`/`content` or `from`/`value` objects, or from a provider's own."""
    if isinstance(conversation, str) and conversation.lstrip().startswith("["):  # as a table's cell holds it
        conversation = from_json_text(conversation, field)
    if not isinstance(conversation, list | tuple) or not conversation:
        problem = f"a conversation is a list of messages, not {show(conversation)}"
        raise Fault("wrong type", field, problem, "Write [{'role': 'user', 'content': ...}, ...]")
    turns = [
        from_json_text(turn, f"{field}[{number}]") if isinstance(turn, str) and turn.lstrip().startswith("{") else turn
        for number, turn in enumerate(conversation)
    ]
    turns = without_added_nulls(standard_turns(turns), tools, field)
    return [_message(turn, f"{field}[{number}]") for number, turn in enumerate(turns)]


def _message(turn: Any, field: str) -> Message:
    spelling = _known_role(turn, field)
    role = ROLES[spelling]
    # Columnar formats give every message each key that any message has.
    rest = {key: value for key, value in turn.items() if value is not None and key not in ("role", "from")}
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    if type(content) is str and not rest and spelling != "function_call":
        return Message(role, content)

    if role == "tool":
        content = _result(content, rest)
    if UNREAD_PART in rest:
        problem = f"it has a part that is no text, reasoning, call or result: {show(kind_of(rest[UNREAD_PART][0]))}"
        raise Fault("unread part", field, problem, "Turn it into text with map=, or skip it with on_error='skip'")
    calls = _calls(rest, field)
    if spelling == "function_call":
        if thought := isinstance(content, str) and _THOUGHT_BEFORE_A_CALL.match(content):  # as LLaMA-Factory has it
            rest["reasoning_content"], content = thought[1].strip(), thought.string[thought.end() :]
        content, calls = "", [*read_calls(content, field), *calls]
    if calls and role != "assistant":
        problem = f"only the assistant calls tools, and this is a {role} message"
        raise Fault("wrong type", field, problem, "Correct its role")
    keys = [key for key in REASONING_KEYS if key in rest and key != PARTS_REASONING]
    reasoning = _reasoning(rest, field)
    if content is None and (calls or reasoning is not None):
        content = ""
    flags, in_prompt = switches(rest), bool(rest.pop(IN_PROMPT, False))
    extras = {key: value for key, value in rest.items() if key not in flags}
    is_on = any(on for flag, on in flags.items() if flag not in (*WEIGHTS, "label"))  # files weigh every message 1
    is_off = not all(flags.values())
    return Message(role, _text(content, field), reasoning, calls, extras, keys, is_off, in_prompt, is_on and not is_off)


def _known_role(turn: object, field: str) -> str:
    if isinstance(turn, dict) and not (turn.get("role") or turn.get("from")) and turn.get("type"):
        problem = f"it has no role, and an item of the type {show(turn['type'])} is not read"
        raise Fault("wrong type", field, problem, "Turn it into a message with map=")
    if not isinstance(turn, dict) or not ("role" in turn or "from" in turn):
        problem = f"a message is an object with a role, not {show(turn)}"
        raise Fault("wrong type", field, problem, "Give it 'role' and 'content', or 'from' and 'value'")
    spelling = spelling_of(turn)
    if spelling not in ROLES:
        raise not_among("unknown role", field, f"the role {show(spelling)} is unknown", spelling, ROLES)
    return spelling


def _reasoning(rest: dict[str, Any], field: str) -> str | None:
    """Takes it out of `rest`."""
    thoughts = [_text(rest.pop(key), f"{field}.{key}") for key in REASONING_KEYS if key in rest]
    if len({thought.strip() for thought in thoughts} - {""}) > 1:
        raise Fault("two reasonings", field, "it has two different reasonings", "Remove one with map=")
    return next(filter(None, thoughts), "") if thoughts else None


def _calls(rest: dict[str, Any], field: str) -> list[Call]:
    calls = read_calls(rest.pop("tool_calls", None), field)
    older = read_calls(rest.pop("function_call", None), field)
    return calls + [call for call in older if call["function"] not in (other["function"] for other in calls)]


def _result(result: Any, rest: dict[str, Any]) -> Any:
    """A tool's result as text. It may be a JSON value of its own, or parts, whose other keys go to `rest`."""
    is_list = isinstance(result, list | tuple)
    if is_list and result and all(map(_is_part, result)):
        content = Content.of(result)
        rest |= content.keys
        return "".join(content.texts)
    is_data = is_list or isinstance(result, dict | int | float)
    return json.dumps(result, ensure_ascii=False, default=str) if is_data else result


def _is_part(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("type") in (*TEXT_TYPES, *_MEDIA_TYPES) or [*filter(item.get, item)] == ["text"]


def _text(value: object, field: str) -> str:
    if not isinstance(value, str):
        problem = f"a message's content is text, not {show(value)}"
        raise Fault("wrong type", field, problem, "Give it a string under 'content' or 'value'")
    return value
