"""What a template leaves out of a conversation. That is a fault, unless the user allows it or it is mere history."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._encoding.chat.forms import Forms
from plait._encoding.chat.rendering import Passage, Rendering
from plait._encoding.chat.turns import Turn
from plait._input.messages.messages import Message
from plait._input.messages.schemas import Tool, name_of

DROPPABLE = ("reasoning", "schema", "system", "text")
_OTHER_TEMPLATE = "Pass a chat_template= that shows it"
_HISTORY = Note(
    "the chat template left out what the assistant thought or said in a turn that is not learnt",
    "That is how the template writes a history",
)


@dataclass
class Drops:
    """Of one row. `allowed` are those of `DROPPABLE` that may go, and `notes` counts what went."""

    allowed: Collection[str]
    notes: list[Note] = field(default_factory=list)

    def check_texts(self, messages: Sequence[Message], rendering: Rendering, learnt: Collection[int]) -> None:
        """`learnt` are the numbers of the messages that have labels."""
        shown = {piece.passage for piece in rendering.shown} if rendering.lost else set()
        for passage in rendering.lost:
            number, message = passage.message, messages[passage.message]
            kind, what = _described(passage, message, is_partly_shown=passage in shown)
            if kind and message.role == "assistant" and number not in learnt:
                self.notes.append(_HISTORY)
            else:
                is_earlier = message.role == "assistant" and any(later > number for later in learnt)
                self.drop(kind, what, f"[{number}]", split_helps=is_earlier)

    def check_calls(self, messages: Sequence[Message], text: str, turns: Sequence[Turn]) -> None:
        """Templates compare names, so those bear no marks. They are sought in their turn."""
        for number, message in enumerate(messages):
            if not message.calls:
                continue
            own = "".join(text[turn.start : turn.end] for turn in _turns_of(number, turns))
            for name, count in Counter(call["function"]["name"] for call in message.calls).items():
                if _count(name, own) < count:
                    self.drop(None, f"a call of {show(name)}", f"[{number}]")
            for call in message.calls:
                for name in _argument_names(call):
                    if not _count(name, own):
                        self.drop(None, f"a tool call's argument {show(name)}", f"[{number}]")

    def check_schemas(self, tools: Sequence[Tool], forms: Forms, rendering: Rendering, turns: Sequence[Turn]) -> None:
        """A tool's name must be among the template's own words, since a user or a call may name it too."""
        taken = sorted([*(piece[:2] for piece in rendering.shown), *((turn.start, turn.end) for turn in turns)])
        words, cursor = [], 0
        for start, end in [*taken, (len(rendering.text), 0)]:
            words.append(rendering.text[cursor:start])
            cursor = max(cursor, end)
        outside = " ".join(words)
        for tool in tools:
            name = name_of(tool)
            if not _count(name, outside):
                self.drop("schema", f"the tool {show(name)}")
            elif lost := forms.schemas.lost_from(tool, outside):
                self.drop("schema", f"{lost} of the tool {show(name)}")

    def drop(self, kind: str | None, what: str, where: str | None = None, *, split_helps: bool = False) -> None:
        """Refuse, unless the `kind` is allowed. None is for what no row can do without."""
        if kind in self.allowed:
            self.notes.append(Note(f"the chat template dropped {kind}", "allow_dropped= allows it", in_summary=True))
            return
        cure = f"{_OTHER_TEMPLATE}, or change the record with map="
        if kind and split_helps:
            cure = (
                "Many templates show it only in the last exchange, so give each answer a row of its own with "
                f"recipes.chat(turns='split'). Or {_OTHER_TEMPLATE.lower()}"
            )
        if kind:
            cure += f". To go on without it, pass allow_dropped={[kind]}"
        raise Fault(f"dropped {kind or 'text'}", where, f"the chat template would drop {what}", cure)


def _described(passage: Passage, message: Message, *, is_partly_shown: bool) -> tuple[str | None, str]:
    """Which of `DROPPABLE` it is, and its name in a message to the user."""
    if passage.kind == "reasoning":
        return "reasoning", "this message's reasoning"
    if passage.column:
        return None, f"the {show(passage.column)} in this message"
    if passage.kind != "text":
        return None, f"a tool call's {passage.kind}"
    if message.is_instruction:
        return "system", "part of this system message" if is_partly_shown else "this system message"
    if is_partly_shown:
        return "text", "part of this message's text"
    if message.calls:
        return "text", "the text beside a tool call"
    return None, f"this {message.role} message"


def _argument_names(call: dict[str, Any]) -> list[str]:
    arguments = call["function"]["arguments"]
    return [str(name) for name, value in arguments.items() if value is not None] if isinstance(arguments, dict) else []


def _count(name: str, text: str) -> int:
    """A template may set a name's dotted parts apart, or write it as JSON, so only its last plain word is sought."""
    if found := text.count(name):
        return found
    words = re.findall(r"[A-Za-z0-9_-]+", name)
    return text.count(words[-1] if words else "")


def _turns_of(message: int, turns: Sequence[Turn]) -> Sequence[Turn]:
    first = bisect_left(turns, message, key=lambda turn: turn.message)
    return [turn for turn in turns[first : first + 2] if turn.message == message]
