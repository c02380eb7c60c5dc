"""What a message says beside its texts, and that neither plait nor the template can act on."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._encoding.chat.drops import Drops
from plait._encoding.chat.template import ChatTemplate
from plait._input.messages.messages import Message
from plait._input.messages.metadata import FLAGS, refuse_broken_off
from plait._input.messages.providers import REASONING_KEYS
from plait._input.unread import JUDGMENTS, is_filled, is_needed, unread

_READ = frozenset({"role", "content", "value", "tools", "tool_calls", "function_call"})
_TEXTS = frozenset({"refusal", "call", "content", "attachment", "document", "file"})
_THOUGHTS = frozenset({"thought", "think", "thinking", "reasoning", "rationale", "plan"})
_MARKS = JUDGMENTS | {"train", "training", "learn", "supervise", "ignore", "skip", "correct", "rejected", "feedback"}


def check_keys(
    messages: Sequence[Message], learnt: Collection[int], template: ChatTemplate, drops: Drops
) -> Iterator[Note]:
    """Refuse a key that may hold a text, or that may say not to learn its turn. Note the others."""
    for number, message in enumerate(messages):
        where = f"[{number}]"
        for key, value in message.extras.items():
            name = str(key)
            if number in learnt and is_filled(value):
                _check_mark(name, value, where, is_read=key in template.keys)
            if key in template.keys:
                continue
            if is_filled(value) and is_needed(name, _READ, _TEXTS):
                raise _unread(name, where, "a part of the chat")
            if _may_be_reasoning(name, value) and number in learnt and not message.reasoning:
                drops.drop("reasoning", f"the reasoning under {show(name)}, a key that it does not read", where)
            yield unread("message key", name, matters=False)


def check_switched_on(messages: Sequence[Message]) -> None:
    """Where only the assistant is learnt."""
    for number, message in enumerate(messages):
        if message.switched_on and message.role != "assistant":
            problem = f"a flag asks to learn this {message.role} message, and only the assistant's turns are learnt"
            cure = "Pass supervise='all' to learn every turn, or remove the flag with map="
            raise Fault("unclear flag", f"[{number}]", problem, cure)


def _check_mark(name: str, value: object, where: str, *, is_read: bool) -> None:
    if name in FLAGS:
        problem = f"the key {name!r} is {show(value)}, and a turn is learnt whole or not at all"
        raise Fault("unclear flag", where, problem, "Make it true or false with map=")
    refuse_broken_off(name, value, where, "give the message 'weight': 0 with map=")
    if not is_read and is_needed(name, frozenset(FLAGS), _MARKS):
        raise _unread(name, where, "that the turn is not to be learnt")


def _may_be_reasoning(name: str, value: object) -> bool:
    is_text = isinstance(value, str | list | tuple | dict) and bool(value)
    return is_text and "signature" not in name.lower() and is_needed(name, frozenset(REASONING_KEYS), _THOUGHTS)


def _unread(name: str, where: str, meaning: str) -> Fault:
    problem = f"nothing reads the message key {show(name)}, which may hold {meaning}"
    cure = "With map=, give it a name that is read, such as 'content' or 'weight', or remove it if it means nothing"
    return Fault("unread key", where, problem, cure)
