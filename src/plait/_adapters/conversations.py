"""Chats, and prompts with completions."""

from __future__ import annotations

from typing import Any

from plait._adapters.aliases import find, joined, refuse_misspelt
from plait._adapters.built_in import BuiltIn
from plait._adapters.turns import (
    ALPACA,
    MESSAGES,
    alpaca_prompt,
    as_turns,
    completed,
    opens_a_conversation,
    past_repeat,
    said,
    use_repeats,
    with_system,
)
from plait._chat.messages import role_of
from plait._core.unread import JUDGMENTS, Needed
from plait._fields.rows import Adapted, Record

_OWN_COLUMNS = (*MESSAGES, "prompt", "completion", "system")
_COLUMNS = (*_OWN_COLUMNS, *ALPACA, "functions")
NEEDED = Needed(frozenset({"system", "context"}), JUDGMENTS | {"reasoning", "thinking", "chosen", "rejected"})


def adapt_chat(record: Record, *, alpaca: bool = True, last_only: bool = False) -> Adapted:
    """To `messages`, unless the prompt and its completion are plain strings."""
    adapted = Adapted(record)
    name, given = find(record, MESSAGES)
    if given is not None:
        turns = as_turns(given)
        adapted.used.add(name)
        if turns and len(record) > 1:
            use_repeats(adapted, turns, (*_OWN_COLUMNS, *ALPACA))
            if any(role_of(turn) == "assistant" for turn in as_turns(record.get("prompt")) or ()):
                adapted.used.discard("prompt")  # it says which answers not to learn
    elif alpaca and record.get("prompt") is None and (turns := alpaca_prompt(adapted)):
        name = "instruction"
        adapted.used.add("output")
        turns += [] if record.get("output") is None else [said("assistant", record["output"])]
    else:
        name, turns, last_only = "prompt", _prompt_and_completion(adapted), False
        if turns is None:
            refuse_misspelt(record, MESSAGES, _OWN_COLUMNS)
    if turns and last_only:
        last = max((number for number, turn in enumerate(turns) if role_of(turn) == "assistant"), default=len(turns))
        turns = completed(turns[:last], turns[last:])
    adapted["messages"] = given if turns is None else with_system(adapted, turns)
    adapted.names["messages"] = name
    if turns and given is None and record.get(answer := "output" if name == "instruction" else "completion"):
        adapted.names[f"messages[{len(adapted['messages']) - 1}]"] = answer
    if turns and record.get("functions") and not record.get("tools"):  # OpenAI's older name
        adapted["tools"], adapted.names["tools"] = record["functions"], "functions"
        adapted.used.add("functions")
    return adapted


def adapt_unpaired(record: Record) -> Adapted:
    """A chat whose last answer, or whose completion, has a `label`: true if it is a good one."""
    adapted = adapt_chat(record, last_only=True)
    name, adapted["label"] = find(record, ("label", "kto_tag"))
    adapted.names["label"] = name
    adapted.used.add(name)
    return adapted


def adapt_context(record: Record, *, apart: bool = False) -> Adapted:
    """As `adapt_chat`, with a list of passages as one `context`. One that stays `apart` needs no marker in the chat."""
    adapted = adapt_chat(record, alpaca=False)  # those columns are for the recipe's own template
    if apart and isinstance(adapted["messages"], list):
        turns = adapted["messages"]
        adapted["messages"] = [_without_marker(turn) if role_of(turn) == "user" else turn for turn in turns]
    adapted["context"] = joined(record.get("context"), "\n\n")
    if "context" not in record:
        refuse_misspelt(record, ("context",), _OWN_COLUMNS)
    return adapted


def _prompt_and_completion(adapted: Adapted) -> list[Any] | None:
    """None if neither is a list of messages."""
    record = adapted.source
    prompt, completion = as_turns(record.get("prompt")), as_turns(record.get("completion"))
    if prompt is None and completion is None:
        return None
    adapted.used.add("completion")
    if completion is None:
        completion = [] if record.get("completion") is None else [said("assistant", record["completion"])]
    if opens_a_conversation(completion):
        if prompt is None:
            use_repeats(adapted, completion, ("prompt",))
            return completed(completion[:-1], completion[-1:])
        prompt, completion = past_repeat(prompt, completion) or (prompt, completion)
    adapted.used.add("prompt")
    return completed([said("user", record.get("prompt"))] if prompt is None else prompt, completion)


def _without_marker(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_marker(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_marker, value))
    return value.replace("{context}", "", 1) if isinstance(value, str) else value


CHAT = BuiltIn(adapt_chat, _COLUMNS, needed=NEEDED)
CONTEXT = BuiltIn(adapt_context, _OWN_COLUMNS, needed=NEEDED)
UNPAIRED = BuiltIn(adapt_unpaired, (*_COLUMNS, "label", "kto_tag"), needed=NEEDED._replace(in_training=frozenset()))
