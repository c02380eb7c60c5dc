"""The ways in which a record holds a conversation, or the prompt of one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from plait._core.errors import Fault, show
from plait._input.limits import parse_cell
from plait._input.messages.messages import IN_PROMPT
from plait._input.messages.providers import REASONING_KEYS, standard_turns
from plait._input.messages.roles import role_of
from plait._input.records import Adapted
from plait._input.unread import is_filled, is_needed

MESSAGES = ("messages", "conversations", "conversation", "contents")
ALPACA = ("instruction", "input", "output", "history")
PROMPT_WORDS = frozenset({"system", "context", "document", "passage", "history", "tools", "functions", "definitions"})
_OBJECTS_AS_TEXT = re.compile(r'\s*(\[\s*)?\{\s*"')


def as_turns(value: Any) -> list[Any] | None:
    """A list of messages, one message, or either as JSON text, in one form. None for plain text, and for nothing."""
    if isinstance(value, str):
        return _parsed_turns(value) if _OBJECTS_AS_TEXT.match(value) else None
    value = value.tolist() if hasattr(value, "tolist") else value
    value = [value] if isinstance(value, dict) else value
    return standard_turns(value) if isinstance(value, list | tuple) else None


def _parsed_turns(text: str) -> list[Any] | None:
    with suppress(ValueError):
        turns = as_turns(parse_cell(text))
        if turns and all(role_of(turn) and turn.keys() & {"content", "value", "tool_calls"} for turn in turns):
            return turns
    return None


def said(role: str, text: Any) -> dict[str, Any]:
    return {"role": role, "content": text}


def text_of(turn: Any) -> Any:
    return (turn.get("content") or turn.get("value")) if isinstance(turn, dict) else None


def is_same_turn(one: Any, other: Any) -> bool:
    """Whatever the spelling of role and content, and the nulls that a columnar format added."""

    def rest(turn: Any) -> Any:
        spelt = ("role", "from", "content", "value")
        return {k: v for k, v in turn.items() if k not in spelt and v is not None} if isinstance(turn, dict) else turn

    return (role_of(one), text_of(one), rest(one)) == (role_of(other), text_of(other), rest(other))


def completed(prompt: list[Any], completion: list[Any]) -> list[Any]:
    """One conversation, in which only the completion is learnt."""
    return [*(turn | {IN_PROMPT: True} if isinstance(turn, dict) else turn for turn in prompt), *completion]


def opens_a_conversation(turns: list[Any]) -> bool:
    return len(turns) > 1 and role_of(turns[0]) in ("system", "developer", "user")


def past_repeat(prompt: list[Any], turns: list[Any]) -> tuple[list[Any], list[Any]] | None:
    """The prompt and the rest, if the turns repeat the prompt. Only one of the two need have the system message."""
    own, theirs = (each[:1] if each and role_of(each[0]) == "system" else [] for each in (prompt, turns))
    asked, rest = prompt[len(own) :], turns[len(theirs) :]
    is_repeat = len(asked) < len(rest) and all(map(is_same_turn, [*asked, *own], [*rest[: len(asked)], *theirs]))
    return ([*(theirs or own), *rest[: len(asked)]], rest[len(asked) :]) if is_repeat else None


def alpaca_prompt(adapted: Adapted) -> list[Any] | None:
    """As LLaMA-Factory reads it: earlier exchanges, then the instruction and its input, with a line break between."""
    return None if adapted.source.get("instruction") is None else _after_history(adapted, ("instruction", "input"))


def query_prompt(adapted: Adapted) -> list[Any] | None:
    """As ms-swift reads it: earlier exchanges, then the query."""
    return None if adapted.source.get("query") is None else _after_history(adapted, ("query",))


def _after_history(adapted: Adapted, columns: tuple[str, ...]) -> list[Any]:
    record = adapted.source
    adapted.used.update((*columns, "history"))
    texts = [_alpaca_text(record.get(column), column) for column in columns]
    turns = [
        said(role, text) for pair in _history(record.get("history")) for role, text in zip(_ROLES, pair, strict=True)
    ]
    return [*turns, said("user", "\n".join(filter(None, texts)))]


_ROLES = ("user", "assistant")


def _alpaca_text(value: Any, column: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | None):
        raise Fault("wrong type", column, f"it must be text, not {show(value)}", "Convert it with map=")
    return str(value) if is_filled(value) else ""


def _history(value: Any) -> list[Any]:
    pairs = value if is_filled(value) else []
    if isinstance(pairs, str):
        with suppress(ValueError):
            pairs = parse_cell(pairs, "history")
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        problem = f"it must list pairs of a question and its answer, not {show(value)}"
        raise Fault("wrong type", "history", problem, "Convert it with map=")
    return list(pairs)


def prompt_columns(adapted: Adapted) -> list[str]:
    """The texts whose names say that an answer may rest on them."""
    texts = (name for name, value in adapted.source.items() if isinstance(value, str))
    return [name for name in texts if is_needed(str(name), frozenset(), PROMPT_WORDS)]


def use_repeats(adapted: Adapted, turns: list[Any], columns: Iterable[str]) -> None:
    """Data sets often hold a text of the conversation a second time, in a column of its own. Nothing is lost then."""
    for column in columns:
        value = adapted.source.get(column)
        if value is None or column in adapted.used:
            continue
        if isinstance(value, str):
            thoughts = (turn.get(key) for turn in turns if isinstance(turn, dict) for key in REASONING_KEYS)
            texts = (text for text in (*map(text_of, turns), *thoughts) if isinstance(text, str))
            is_repeat = any(value.strip() in text for text in texts)
        else:
            own = as_turns(value)
            is_repeat = own is not None and all(any(is_same_turn(one, other) for other in turns) for one in own[-2:])
        if is_repeat:
            adapted.used.add(column)
