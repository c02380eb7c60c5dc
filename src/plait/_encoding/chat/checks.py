"""Checks that nothing in a record is lost: the messages and their `RenderedChat` go in, and notes or a fault come out.

A template may drop a text, a tool call or some of a tool's schema, and a message may have a key that nothing reads.
Each is a fault, unless `allow_dropped` names it or it is only how the template writes a history.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._encoding.chat.formatter import ChatFormatter
from plait._encoding.chat.markers import TextSource
from plait._encoding.chat.rendering import RenderedChat
from plait._encoding.chat.template import ChatTemplate
from plait._encoding.chat.turns import Turn
from plait._input.messages.images import IMAGE_KEY
from plait._input.messages.messages import Message
from plait._input.messages.metadata import FLAGS, refuse_broken_off
from plait._input.messages.providers import REASONING_KEYS
from plait._input.messages.schemas import Tool, name_of
from plait._input.messages.tools import arguments_of
from plait._input.unread import JUDGMENTS, is_filled, is_needed, unread

DROPPABLE = ("reasoning", "schema", "system", "text")
_OTHER_TEMPLATE = "Pass a chat_template= that shows it"
_HISTORY = Note(
    "the chat template left out what the assistant thought or said in a turn that is not learnt",
    "That is how the template writes a history",
)

# The message keys that plait reads, and the words that suggest what another key holds.
_READ_KEYS = frozenset({"role", "content", "value", "tools", "tool_calls", "function_call"})
_TEXT_WORDS = frozenset({"refusal", "call", "content", "attachment", "document", "file"})
_REASONING_WORDS = frozenset({"thought", "think", "thinking", "reasoning", "rationale", "plan"})
_FLAG_WORDS = JUDGMENTS | {
    "train", "training", "learn", "supervise", "ignore", "skip", "correct", "rejected", "feedback"
}  # fmt: skip
_PICTURE_WORDS = _TEXT_WORDS | {
    "caption", "alt", "description", "title", "ocr",
    "resize", "resized", "min", "max", "pixel", "scale", "crop", "box", "bbox", "rotate", "rotation", "tile", "patch",
}  # fmt: skip


@dataclass
class ChatChecker:
    """Checks one row. `allowed` are the kinds in `DROPPABLE` that the user lets go, and `notes` says what went.

    In every method, `learnt` has the indices of the messages that get labels.
    """

    allowed: Collection[str]
    notes: list[Note] = field(default_factory=list)

    def check_keys(self, messages: Sequence[Message], learnt: Collection[int], template: ChatTemplate) -> None:
        """Refuse an unread message key that may hold a text, or may say not to learn its turn. Note the other keys."""
        for index, message in enumerate(messages):
            where = f"[{index}]"
            for key, value in message.extras.items():
                name = str(key)
                if name.startswith(IMAGE_KEY):
                    self._check_key_of_image(name.removeprefix(IMAGE_KEY), value, where)
                    continue
                if index in learnt and is_filled(value):
                    _check_flag(name, value, where, is_read=key in template.keys)
                if key in template.keys:
                    continue
                if is_filled(value) and is_needed(name, _READ_KEYS, _TEXT_WORDS):
                    raise _unread_key_fault(name, where, "a part of the chat")
                if _may_be_reasoning(name, value) and index in learnt and not message.reasoning:
                    self.drop("reasoning", f"the reasoning under {show(name)}, a key that it does not read", where)
                self.notes.append(unread("message key", name, matters=False))

    def _check_key_of_image(self, name: str, value: object, where: str) -> None:
        if is_filled(value) and is_needed(name, frozenset(), _PICTURE_WORDS):
            problem = (
                f"nothing reads the key {show(name)} of an image's part, which may hold a text or change the image"
            )
            cure = (
                "With map=, apply it to the image or make it a part of text, and remove it. Or set it in the processor"
            )
            raise Fault("unread key", where, problem, cure)
        self.notes.append(unread("key of an image", name, matters=False))

    def check_texts(self, messages: Sequence[Message], chat: RenderedChat, learnt: Collection[int]) -> None:
        """Account for each text whose markers did not come through."""
        shown = {text.source for text in chat.located} if chat.dropped else set()
        for source in chat.dropped:
            index, message = source.message, messages[source.message]
            kind, what = _describe(source, message, is_partly_shown=source in shown)
            if kind and message.role == "assistant" and index not in learnt:
                self.notes.append(_HISTORY)
            else:
                is_earlier_answer = message.role == "assistant" and any(later > index for later in learnt)
                self.drop(kind, what, f"[{index}]", split_helps=is_earlier_answer)

    def check_calls(self, messages: Sequence[Message], text: str, turns: Sequence[Turn]) -> None:
        """Search each turn for the names of its calls and arguments. Names get no markers, as templates test them."""
        for index, message in enumerate(messages):
            if not message.calls:
                continue
            first = bisect_left(turns, index, key=lambda turn: turn.message)
            own_turns = [turn for turn in turns[first : first + 2] if turn.message == index]
            own_text = "".join(text[turn.start : turn.end] for turn in own_turns)
            for name, count in Counter(call["function"]["name"] for call in message.calls).items():
                if _count_name(name, own_text) < count:
                    self.drop(None, f"a call of {show(name)}", f"[{index}]")
            for call in message.calls:
                for name in _argument_names(call):
                    if not _count_name(name, own_text):
                        self.drop(None, f"a tool call's argument {show(name)}", f"[{index}]")

    def check_tools(
        self, tools: Sequence[Tool], formatter: ChatFormatter, chat: RenderedChat, turns: Sequence[Turn]
    ) -> None:
        """Search for each tool in the template's own text alone, since a user or a call may name the tool too."""
        from_record = sorted(
            [(text.start, text.end) for text in chat.located] + [(turn.start, turn.end) for turn in turns]
        )
        runs, cursor = [], 0
        for start, end in from_record:
            runs.append(chat.text[cursor:start])
            cursor = max(cursor, end)
        template_text = " ".join([*runs, chat.text[cursor:]])
        for tool in tools:
            name = name_of(tool)
            if not _count_name(name, template_text):
                self.drop("schema", f"the tool {show(name)}")
                continue
            as_json = json.dumps(tool, ensure_ascii=False, default=str)
            if as_json not in template_text and (dropped := formatter.dropped_from_schema(as_json)):
                self.drop("schema", f"{dropped} of the tool {show(name)}")

    def drop(self, kind: str | None, what: str, where: str | None = None, *, split_helps: bool = False) -> None:
        """Note a loss if its `kind` is allowed, and else refuse the record. None is for what no row can do without."""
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


def check_only_assistant_is_flagged(messages: Sequence[Message]) -> None:
    for index, message in enumerate(messages):
        if message.switched_on and message.role != "assistant":
            problem = f"a flag asks to learn this {message.role} message, and only the assistant's turns are learnt"
            cure = "Pass supervise='all' to learn every turn, or remove the flag with map="
            raise Fault("unclear flag", f"[{index}]", problem, cure)


def check_arguments(messages: Sequence[Message], learnt: Collection[int]) -> None:
    """Refuse a broken call that would be learnt. In the history it may stay, as a model has to recover from such."""
    for index in sorted(learnt):
        for call in messages[index].calls:
            if not isinstance(arguments := arguments_of(call), dict):
                problem = f"a tool call's arguments are no JSON object, but {show(arguments)}"
                cure = "With map=, correct them or give the message 'weight': 0. Or skip it with on_error='skip'"
                raise Fault("broken arguments", f"[{index}]", problem, cure)


def _check_flag(name: str, value: object, where: str, *, is_read: bool) -> None:
    """Refuse a key of a learnt message that may mean that the message should not be learnt."""
    if name in FLAGS:
        problem = f"the key {name!r} is {show(value)}, and a turn is learnt whole or not at all"
        raise Fault("unclear flag", where, problem, "Make it true or false with map=")
    refuse_broken_off(name, value, where, "give the message 'weight': 0 with map=")
    if not is_read and is_needed(name, frozenset(FLAGS), _FLAG_WORDS):
        raise _unread_key_fault(name, where, "that the turn is not to be learnt")


def _may_be_reasoning(name: str, value: object) -> bool:
    is_text = isinstance(value, str | list | tuple | dict) and bool(value)
    return is_text and "signature" not in name.lower() and is_needed(name, frozenset(REASONING_KEYS), _REASONING_WORDS)


def _unread_key_fault(name: str, where: str, meaning: str) -> Fault:
    problem = f"nothing reads the message key {show(name)}, which may hold {meaning}"
    cure = "With map=, give it a name that is read, such as 'content' or 'weight', or remove it if it means nothing"
    return Fault("unread key", where, problem, cure)


def _describe(source: TextSource, message: Message, *, is_partly_shown: bool) -> tuple[str | None, str]:
    """Return a dropped text's kind in `DROPPABLE`, if it has one, and what to call the text in an error."""
    if source.kind == "reasoning":
        return "reasoning", "this message's reasoning"
    if source.column:
        return None, f"the {show(source.column)} in this message"
    if source.kind != "text":
        return None, f"a tool call's {source.kind}"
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


def _count_name(name: str, text: str) -> int:
    """Count a name in a text, or else its last plain word, as a template may split it at dots or write it as JSON."""
    if count := text.count(name):
        return count
    words = re.findall(r"[A-Za-z0-9_-]+", name)
    return text.count(words[-1] if words else "")
