"""What a template left out of a conversation: a fault where the row would teach something wrong, or else a note."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from plait._chat.forms import dropped
from plait._chat.messages import KNOWN_KEYS, Message
from plait._chat.rendering import Rendering
from plait._chat.template import ChatTemplate
from plait._chat.tools import function_of
from plait._chat.turns import Turn
from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._core.unread import is_filled, seems_to_matter, unread

_OTHER_TEMPLATE = "Pass a chat_template= that shows it"
_REASONING = Note(
    "the chat template dropped reasoning",
    f"Many keep only the last exchange's, so give each answer a row with turns='split'. Or {_OTHER_TEMPLATE.lower()}",
)
_BESIDE_A_CALL = Note("the chat template dropped the text beside a tool call", _OTHER_TEMPLATE)
_INSTRUCTION = Note(
    "the chat template dropped a system message", f"Put its text in a user's turn. Or {_OTHER_TEMPLATE.lower()}"
)
_PART = Note("the chat template dropped part of a message", _OTHER_TEMPLATE)
_KEY_WORDS = frozenset({"thought", "think", "reasoning", "rationale", "refusal", "plan", "train", "call", "content"})


def lost_texts(messages: Sequence[Message], rendering: Rendering, *, reasoning_from: int) -> Iterator[Note]:
    """Reasoning is missed only from that message on."""
    shown = {piece.passage for piece in rendering.shown} if rendering.lost else set()
    for passage in rendering.lost:
        message = messages[passage.message]
        if passage.kind == "reasoning":
            yield from [_REASONING] * (passage.message >= reasoning_from)
        elif passage.column:
            raise _fault(passage.message, f"the {show(passage.column)} in this message")
        elif passage.kind != "text":
            raise _fault(passage.message, f"a tool call's {passage.kind}")
        elif passage in shown:
            yield _PART
        elif message.is_instruction:
            yield _INSTRUCTION
        elif message.calls:
            yield _BESIDE_A_CALL
        elif message.text.strip():
            raise _fault(passage.message, f"this {message.role} message")


def check_tools(messages: Sequence[Message], tools: Sequence[Any] | None, text: str, turns: Sequence[Turn]) -> None:
    """Templates compare names, so those bear no marks. They are sought: a call's in its turn, a schema's outside."""
    for number, message in enumerate(messages):
        if message.calls:
            own = "".join(text[turn.start : turn.end] for turn in _turns_of(number, turns))
            for name, count in Counter(call["function"]["name"] for call in message.calls).items():
                if _count(name, own) < count:
                    raise _fault(number, f"a call of {show(name)}")
    if tools:
        ends, starts = [0, *(turn.end for turn in turns)], [*(turn.start for turn in turns), len(text)]
        outside = "".join(text[end:start] for end, start in zip(ends, starts, strict=True))
        if not all(_count(str(function_of(tool).get("name", "")), outside) for tool in tools):
            raise dropped("tools")


def unread_keys(messages: Sequence[Message], template: ChatTemplate) -> Iterator[Note]:
    for message in messages:
        for key, value in message.extras.items():
            if key not in template.keys:
                matters = is_filled(value) and seems_to_matter(str(key), KNOWN_KEYS, _KEY_WORDS)
                yield unread("message key", str(key), matters=matters)


def _count(name: str, text: str) -> int:
    """A template may set a name's dotted parts apart, or write it as JSON, so only its last plain word is sought."""
    words = re.findall(r"[^\W_]+", name)
    return text.count(words[-1] if words else "")


def _turns_of(message: int, turns: Sequence[Turn]) -> Sequence[Turn]:
    first = bisect_left(turns, message, key=lambda turn: turn.message)
    return [turn for turn in turns[first : first + 2] if turn.message == message]


def _fault(message: int, what: str) -> Fault:
    cure = f"{_OTHER_TEMPLATE}, or change the record with map="
    return Fault("dropped text", f"[{message}]", f"the chat template would drop {what}", cure)
