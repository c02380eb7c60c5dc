"""Conversations as people save them, brought into one form."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from plait._chat.tools import FILLER_NULLS, Call, from_json_text, has_null, read_calls
from plait._core.errors import Fault, not_among, show
from plait._core.notes import Note
from plait._core.unread import is_filled, seems_to_matter, unread

IN_PROMPT = "plait: in the prompt"
"""An adapter sets this key on the messages that come before a completion."""

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
INLINE_CALL, INLINE_RESULT = "<tool_call>", "<tool_response>"  # as data in Hermes's format has them in its texts

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    "system": "system",
    "developer": "developer",
}
# Each flag, and the value by which it switches a turn off.
_FLAGS = {"weight": 0, "loss": 0, "loss_mask": 0, "train": 0, "training": 0, "trainable": 0, "masked": 1}
_TRUTH = {"true": 1, "false": 0, "1": 1, "0": 0, "1.0": 1, "0.0": 0}
KNOWN_KEYS = frozenset({"role", "content", "value", "tools", "tool_calls", "function_call", *REASONING_KEYS, *_FLAGS})

_TEXT_PARTS = ("text", "input_text", "output_text")
_THOUGHT_BEFORE_A_CALL = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TWO_REASONINGS = Note("a message has two different reasonings, of which one is used", "Remove the other with map=")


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

    @property
    def is_learnt(self) -> bool:
        return self.role == "assistant" and not (self.switched_off or self.in_prompt)

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")


def read_messages(conversation: object, field: str, notes: list[Note]) -> list[Message]:
    """From `role`/`content` or `from`/`value` objects."""
    if isinstance(conversation, str) and conversation.lstrip().startswith("["):  # as a table's cell holds it
        conversation = from_json_text(conversation, field)
    if not isinstance(conversation, list | tuple) or not conversation:
        problem = f"a conversation is a list of messages, not {show(conversation)}"
        raise Fault("wrong type", field, problem, "Write [{'role': 'user', 'content': ...}, ...]")
    messages = [_message(turn, f"{field}[{number}]", notes) for number, turn in enumerate(conversation)]
    first = conversation[0]
    was_a_table = isinstance(first, dict) and first.get("tool_calls", ()) is None and messages[0].role != "assistant"
    if was_a_table and any(has_null(call["function"]["arguments"]) for each in messages for call in each.calls):
        notes.append(FILLER_NULLS)
    return messages


def role_of(turn: object) -> str | None:
    """None for anything but a message with a known role."""
    return _ROLES.get(_spelling(turn)) if isinstance(turn, dict) else None


def _spelling(turn: dict[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from")).strip().lower()


def _message(turn: object, field: str, notes: list[Note]) -> Message:
    if isinstance(turn, str) and turn.lstrip().startswith("{"):
        turn = from_json_text(turn, field)
    if not isinstance(turn, dict) or not ("role" in turn or "from" in turn):
        problem = f"a message is an object with a role, not {show(turn)}"
        raise Fault("wrong type", field, problem, "Give it 'role' and 'content', or 'from' and 'value'")
    spelling = _spelling(turn)
    if spelling not in _ROLES:
        raise not_among("unknown role", field, f"the role {show(spelling)} is unknown", spelling, _ROLES)
    role = _ROLES[spelling]
    # Columnar formats give every message each key that any message has.
    rest = {key: value for key, value in turn.items() if value is not None and key not in ("role", "from")}
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    if type(content) is str and not rest and spelling != "function_call":
        return Message(role, content)

    calls = _calls(rest, field)
    if spelling == "function_call":
        if thought := isinstance(content, str) and _THOUGHT_BEFORE_A_CALL.match(content):  # as LLaMA-Factory has it
            rest["reasoning_content"], content = thought[1].strip(), thought.string[thought.end() :]
        content, calls = "", [*read_calls(content, field), *calls]
    if calls and role != "assistant":
        problem = f"only the assistant calls tools, and this is a {role} message"
        raise Fault("wrong type", field, problem, "Correct its role")
    keys = [key for key in REASONING_KEYS if key in rest]
    thoughts = [_text(rest.pop(key), f"{field}.{key}") for key in keys]
    if role == "tool" and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | tuple):
        content = _joined(content, thoughts, notes)
    if content is None and (calls or thoughts):
        content = ""
    if len(set(filter(None, thoughts))) > 1:
        notes.append(_TWO_REASONINGS)
    reasoning = next(filter(None, thoughts), "") if thoughts else None
    switched_off, in_prompt = _is_switched_off(rest, role, notes), bool(rest.pop(IN_PROMPT, False))
    return Message(role, _text(content, field), reasoning, calls, rest, keys, switched_off, in_prompt)


def _calls(rest: dict[str, Any], field: str) -> list[Call]:
    calls = read_calls(rest.pop("tool_calls", None), field)
    older = read_calls(rest.pop("function_call", None), field)
    return calls + [call for call in older if call["function"] not in (other["function"] for other in calls)]


def _joined(parts: Sequence[Any], thoughts: list[str], notes: list[Note]) -> Any:
    """The text of content that comes in parts, or else the parts. Parts that are reasoning go to `thoughts`."""
    texts, reasoning = [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("thinking", "reasoning") and isinstance(thought := part.get(kind) or part.get("text"), str):
            reasoning.append(thought)
        elif isinstance(part, dict) and isinstance(part.get("text"), str) and kind in (None, *_TEXT_PARTS):
            texts.append(part["text"])
            others = (str(key) for key in part.keys() - {"type", "text"} if is_filled(part[key]))
            notes += [unread("key of a text part", key, matters=seems_to_matter(key, KNOWN_KEYS)) for key in others]
        else:
            return parts
    if reasoning:
        thoughts.append("".join(reasoning))
    return "".join(texts)


def _is_data(result: Any) -> bool:
    """Whether a tool's result is a JSON value of its own, and neither a text nor the parts of one."""

    def is_part(item: Any) -> bool:
        if not isinstance(item, dict):
            return False
        return item.get("type") in (*_TEXT_PARTS, "image", "image_url") or [*filter(item.get, item)] == ["text"]

    if isinstance(result, list | tuple):
        return not (result and all(map(is_part, result)))
    return isinstance(result, dict | int | float)


def _text(value: object, field: str) -> str:
    if not isinstance(value, str):
        problem = f"a message's content is text, not {show(value)}"
        raise Fault("wrong type", field, problem, "Give it a string under 'content' or 'value'")
    return value


def _is_switched_off(rest: dict[str, Any], role: str, notes: list[Note]) -> bool:
    """Takes the flags out of `rest`. One that asks for more than on or off for an assistant's turn is noted."""
    switched_off = False
    for flag in [flag for flag in _FLAGS if flag in rest]:
        value = rest.pop(flag)
        state = _TRUTH.get(str(value).strip().lower())
        if state is None and is_filled(value):
            cure = "A turn is learnt whole or not at all: make it true or false with map="
            notes.append(Note(f"the message key {flag!r} is neither on nor off, and counts as on", cure))
        elif state == _FLAGS[flag]:
            switched_off = True
        elif state is not None and role != "assistant" and flag != "weight":  # files weigh every message 1
            cure = "Pass supervise='all' to learn every turn"
            notes.append(Note(f"the message key {flag!r} switches on a turn that is not the assistant's", cure))
    return switched_off
