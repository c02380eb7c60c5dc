"""The ways in which a record's columns hold a conversation, its prompt, its system message and its tools."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from plait._core.errors import Fault, show
from plait._input.adapters.base import find
from plait._input.limits import parse_cell
from plait._input.messages.messages import IN_PROMPT
from plait._input.messages.metadata import role_of
from plait._input.messages.providers import REASONING_KEYS, standard_turns
from plait._input.messages.tools import from_json_text
from plait._input.records import Adapted
from plait._input.unread import is_filled, is_needed

MESSAGES = ("messages", "conversations", "conversation", "contents")
ALPACA = ("instruction", "input", "output", "history")
PROMPT_WORDS = frozenset({"system", "context", "document", "passage", "history", "tools", "functions", "definitions"})
SYSTEM = ("system", "system_prompt", "systemInstruction", "system_instruction")
TOOLS = ("functions", "toolConfig")
RESPONSES = ("instructions", "previous_response_id", "reasoning")
_ROLES = ("user", "assistant")
_OBJECTS_AS_TEXT = re.compile(r'\s*(\[\s*)?\{\s*"')


def as_turns(value: Any) -> list[Any] | None:
    """Read a list of messages, one message, or either as JSON text. Return None for plain text and for None."""
    if isinstance(value, str):
        return _parsed_turns(value) if _OBJECTS_AS_TEXT.match(value) else None
    value = value.tolist() if hasattr(value, "tolist") else value
    value = [value] if isinstance(value, dict) else value
    return standard_turns(value) if isinstance(value, list | tuple) else None


def _parsed_turns(text: str) -> list[Any] | None:
    """Parse JSON text into messages. Return None if it is other JSON, or no JSON at all."""
    with suppress(ValueError):
        turns = as_turns(parse_cell(text))
        if turns and all(role_of(turn) and turn.keys() & {"content", "value", "tool_calls"} for turn in turns):
            return turns
    return None


def new_turn(role: str, text: Any) -> dict[str, Any]:
    return {"role": role, "content": text}


def text_of(turn: Any) -> Any:
    return (turn.get("content") or turn.get("value")) if isinstance(turn, dict) else None


def is_same_turn(one: Any, other: Any) -> bool:
    """Compare two messages, ignoring the spelling of role and content, and the nulls that a columnar format added."""

    def rest(turn: Any) -> Any:
        spelt = ("role", "from", "content", "value")
        return {k: v for k, v in turn.items() if k not in spelt and v is not None} if isinstance(turn, dict) else turn

    return (role_of(one), text_of(one), rest(one)) == (role_of(other), text_of(other), rest(other))


def with_prompt_marked(prompt: list[Any], completion: list[Any]) -> list[Any]:
    """Join a prompt and its completion into one conversation, in which only the completion is learnt."""
    return [*(turn | {IN_PROMPT: True} if isinstance(turn, dict) else turn for turn in prompt), *completion]


def is_in_prompt(turn: Any) -> bool:
    return isinstance(turn, dict) and IN_PROMPT in turn


def opens_a_conversation(turns: list[Any]) -> bool:
    """Tell whether the messages are a whole conversation, and not only an answer."""
    return len(turns) > 1 and role_of(turns[0]) in ("system", "developer", "user")


def split_after_prompt(prompt: list[Any], turns: list[Any]) -> tuple[list[Any], list[Any]] | None:
    """Split `turns` into the prompt and the rest, if they start by repeating `prompt`. Otherwise return None.

    It is enough for one of the two to have the system message.
    """
    prompt_system, asked = _system_and_rest(prompt)
    own_system, rest = _system_and_rest(turns)
    repeated, answer = rest[: len(asked)], rest[len(asked) :]
    if not answer or not all(map(is_same_turn, [*asked, *prompt_system], [*repeated, *own_system])):
        return None
    return [*(own_system or prompt_system), *repeated], answer


def _system_and_rest(turns: list[Any]) -> tuple[list[Any], list[Any]]:
    count = 1 if turns and role_of(turns[0]) == "system" else 0
    return turns[:count], turns[count:]


def alpaca_prompt(adapted: Adapted) -> list[Any] | None:
    """Read Alpaca's columns as LLaMA-Factory does: the `history`, then `instruction` and `input` on two lines."""
    return None if adapted.source.get("instruction") is None else _after_history(adapted, ("instruction", "input"))


def query_prompt(adapted: Adapted) -> list[Any] | None:
    """Read ms-swift's columns: the `history`, then the `query`."""
    return None if adapted.source.get("query") is None else _after_history(adapted, ("query",))


def _after_history(adapted: Adapted, columns: tuple[str, ...]) -> list[Any]:
    """Return the messages of the record's `history`, and then the texts of `columns` as one user's message."""
    record = adapted.source
    adapted.used.update((*columns, "history"))
    texts = [_alpaca_text(record.get(column), column) for column in columns]
    turns = [
        new_turn(role, text)
        for pair in _history(record.get("history"))
        for role, text in zip(_ROLES, pair, strict=True)
    ]
    return [*turns, new_turn("user", "\n".join(filter(None, texts)))]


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
    """List the text columns whose names, such as `context`, say that an answer may rest on them."""
    texts = (name for name, value in adapted.source.items() if isinstance(value, str))
    return [name for name in texts if is_needed(str(name), frozenset(), PROMPT_WORDS)]


def mark_repeats_used(adapted: Adapted, turns: list[Any], columns: Iterable[str]) -> None:
    """Count each of these columns as used if it only repeats a text of the conversation, since nothing is lost."""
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


def responses_turns(adapted: Adapted) -> list[Any] | None:
    """Read OpenAI's Responses: `instructions`, an `input`, and its `output`. Return None for any other record."""
    record = adapted.source
    asked, answered = as_turns(record.get("input")), as_turns(record.get("output"))
    if record.get("instruction") is not None or record.get("input") is None:
        return None
    if not any(map(role_of, [*(asked or ()), *(answered or ())])) and record.get("instructions") is None:
        return None
    if is_filled(record.get("previous_response_id")):
        problem = "the chat goes on from an earlier response, which the record does not hold"
        cure = "Put its items into 'input' with map=, and leave this out with Source(drop=['previous_response_id'])"
        raise Fault("missing history", "previous_response_id", problem, cure)
    adapted.used.update(("instructions", "input", "output"))
    if isinstance(record.get("reasoning"), dict):  # the request's settings, such as its effort
        adapted.used.add("reasoning")
    instructions = record.get("instructions")
    prompt = as_turns(instructions) or []
    if not prompt and is_filled(instructions):
        prompt = [new_turn("system", instructions)]
    prompt += [new_turn("user", record["input"])] if asked is None else asked
    if not is_filled(record.get("output")):
        return prompt
    return with_prompt_marked(prompt, [new_turn("assistant", record["output"])] if answered is None else answered)


def with_system(adapted: Adapted, turns: list[Any]) -> list[Any]:
    """Put a column such as `system` first as a system message, unless the conversation opens with its own."""
    name = next((name for name in SYSTEM if is_filled(adapted.source.get(name))), None)
    if name is None or not turns:
        return turns
    if role_of(turns[0]) == "system":
        mark_repeats_used(adapted, turns[:1], (name,))
        return turns
    adapted.used.add(name)
    opening = [new_turn("system", _instruction(adapted.source[name]))]
    return with_prompt_marked(opening, turns) if is_in_prompt(turns[0]) else [*opening, *turns]


def _instruction(system: Any) -> Any:
    """Return the content of a system prompt. Gemini's is a message, each of whose blocks is a paragraph."""
    if not (isinstance(system, dict) and "parts" in system):
        return system
    blocks = system["parts"] if isinstance(system["parts"], list) else [system["parts"]]
    return [each for block in blocks for each in ({"text": "\n\n"}, block)][1:]


def add_tools(adapted: Adapted) -> None:
    """Set `tools` from OpenAI's older `functions`, or Bedrock's `toolConfig`. Gemini's `toolConfig` has no tools."""
    record = adapted.source
    name, tools = find(record, TOOLS)
    if name == "toolConfig" and isinstance(config := from_json_text(tools, name), dict):
        tools = config.get("tools")
        if not tools:
            adapted.used.add(name)
    if is_filled(tools) and not is_filled(record.get("tools")):
        adapted["tools"], adapted.names["tools"] = tools, name
        adapted.used.add(name)
