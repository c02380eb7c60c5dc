"""Chats, and prompts with completions."""

from __future__ import annotations

from typing import Any

from plait._adapters.aliases import find, joined, refuse_misspelt
from plait._adapters.turns import (
    ALPACA,
    MESSAGES,
    alpaca_prompt,
    completed,
    end_of_repeat,
    opens_a_conversation,
    said,
    turns_in,
    use_repeats,
    with_system,
)
from plait._chat.messages import role_of
from plait._core.revision import OTHER_VERDICT
from plait._fields.rows import Adapted, Record

COLUMNS = (*MESSAGES, "prompt", "completion", "system")
LATER_COLUMNS = (*ALPACA, "functions")
UNPAIRED_COLUMNS = (*COLUMNS, *LATER_COLUMNS, "label", "kto_tag")
WORDS = frozenset({"system", "reasoning", "thinking", "chosen", "rejected"})


def adapt_chat(record: Record, *, alpaca: bool = True, last_only: bool = False) -> Adapted:
    """To `messages`, unless the prompt and its completion are plain strings."""
    adapted = Adapted(record)
    name, given = find(record, MESSAGES)
    if given is not None:
        turns = turns_in(adapted, name)
        adapted.used.add(name)
        if turns and len(record) > 1:
            use_repeats(adapted, turns, (*COLUMNS, *ALPACA))
            adapted.notes += [OTHER_VERDICT] * (isinstance(given, str) and bool(record.get("system")))
    elif alpaca and record.get("prompt") is None and (turns := alpaca_prompt(adapted)):
        name = "instruction"
        adapted.used.add("output")
        turns += [] if record.get("output") is None else [said("assistant", record["output"])]
    else:
        name, turns, last_only = "prompt", _prompt_and_completion(adapted), False
        if turns is None:
            refuse_misspelt(record, MESSAGES, COLUMNS)
    if turns and last_only:
        turns = completed(turns[:-1], turns[-1:])
    adapted["messages"] = given if turns is None else with_system(adapted, turns)
    adapted.names["messages"] = name
    if turns and record.get("functions") and not record.get("tools"):  # OpenAI's older name
        adapted["tools"], adapted.names["tools"] = record["functions"], "functions"
        adapted.used.add("functions")
        adapted.notes.append(OTHER_VERDICT)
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
        adapted["messages"] = list(map(_without_marker, adapted["messages"]))
    adapted["context"] = joined(record.get("context"), "\n\n")
    if "context" not in record:
        refuse_misspelt(record, ("context",), COLUMNS)
    return adapted


def _prompt_and_completion(adapted: Adapted) -> list[Any] | None:
    """None if neither is a list of messages."""
    record = adapted.source
    prompt, completion = turns_in(adapted, "prompt"), turns_in(adapted, "completion")
    if prompt is None and completion is None:
        return None
    adapted.used.add("completion")
    if completion is None:
        completion = [] if record.get("completion") is None else [said("assistant", record["completion"])]
    if opens_a_conversation(completion):
        if prompt is None:
            use_repeats(adapted, completion, ("prompt",))
            return completed(completion[:-1], completion[-1:])
        if end := end_of_repeat(prompt, completion):
            prompt, completion = completion[:end], completion[end:]
        else:
            adapted.notes.append(OTHER_VERDICT)
    adapted.used.add("prompt")
    return completed([said("user", record.get("prompt"))] if prompt is None else prompt, completion)


def _without_marker(turn: Any) -> Any:
    if role_of(turn) != "user":
        return turn
    return {key: text.replace("{context}", "", 1) if isinstance(text, str) else text for key, text in turn.items()}
