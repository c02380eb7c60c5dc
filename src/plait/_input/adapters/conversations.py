"""Chats, and prompts with completions."""

from __future__ import annotations

from typing import Any

from plait._input.adapters.aliases import find, joined, refuse_misspelt
from plait._input.adapters.built_in import BuiltIn
from plait._input.adapters.requests import RESPONSES, SYSTEM, TOOLS, responses_turns, take_tools, with_system
from plait._input.adapters.turns import (
    ALPACA,
    MESSAGES,
    PROMPT_WORDS,
    alpaca_prompt,
    as_turns,
    completed,
    opens_a_conversation,
    past_repeat,
    prompt_columns,
    query_prompt,
    said,
    use_repeats,
)
from plait._input.messages.flags import END_KEYS, refuse_broken_off
from plait._input.messages.messages import IN_PROMPT
from plait._input.messages.roles import role_of
from plait._input.records import Adapted, Record
from plait._input.unread import JUDGMENTS, Needed, is_filled

_OWN_COLUMNS = (*MESSAGES, "prompt", "completion", *SYSTEM, *TOOLS, *END_KEYS)
_ANSWERS = ("completion", "output", "response")
_COLUMNS = (*_OWN_COLUMNS, *ALPACA, *RESPONSES, "query", "response", "question")
_THOUGHTS = frozenset({"reasoning", "thinking"})
_VERDICTS = frozenset(
    {"chosen", "rejected", "correct", "correctness", "success", "resolved", "passed", "accepted", "valid", "verified"}
    | {"feedback", "thumbs", "train", "trainable", "masked"}
)
NEEDED = Needed(PROMPT_WORDS, JUDGMENTS | _THOUGHTS | _VERDICTS)


def adapt_chat(record: Record, *, alpaca: bool = True, last_only: bool = False, inference: bool = False) -> Adapted:
    """To `messages`, unless the prompt and its completion are plain strings."""
    adapted = Adapted(record)
    name, given = find(record, MESSAGES)
    answer = None
    if given is not None:
        turns = as_turns(given)
        adapted.used.add(name)
    elif alpaca and record.get("prompt") is None and (found := _instructed(adapted)):
        name, answer, turns = found
    else:
        name, answer, turns = "prompt", "completion", _prompt_and_completion(adapted)
        if turns is None:
            refuse_misspelt(record, MESSAGES[:-1], _COLUMNS)
    if len(record) > 1:
        _use_repeats(adapted, turns or [said("user", record.get("prompt"))], has_messages=given is not None)
    if inference:
        adapted.used.update(_ANSWERS)
    else:
        for key in END_KEYS:
            refuse_broken_off(key, record.get(key), key, f"leave that column out with Source(drop={[key]})")
    if turns and last_only and not (isinstance(turns[0], dict) and IN_PROMPT in turns[0]):
        last = max((number for number, turn in enumerate(turns) if role_of(turn) == "assistant"), default=len(turns))
        turns = completed(turns[:last], turns[last:])
    adapted["messages"] = given if turns is None else with_system(adapted, turns)
    adapted.names["messages"] = name
    if turns and answer and is_filled(record.get(answer)):
        adapted.names[f"messages[{len(adapted['messages']) - 1}]"] = answer
    if len(record) > 1:
        take_tools(adapted)
    return adapted


def _instructed(adapted: Adapted) -> tuple[str, str, list[Any]] | None:
    """The columns of the question and of the answer, and the messages."""
    if turns := responses_turns(adapted):
        return "input", "output", turns
    for question, answer, read in (("instruction", "output", alpaca_prompt), ("query", "response", query_prompt)):
        if turns := read(adapted):
            adapted.used.add(answer)
            text = adapted.source.get(answer)
            return question, answer, turns if text is None else [*turns, said("assistant", text)]
    return None


def _use_repeats(adapted: Adapted, turns: list[Any], *, has_messages: bool) -> None:
    use_repeats(adapted, turns, (*_COLUMNS, *_THOUGHTS, *prompt_columns(adapted)))
    if has_messages and any(role_of(turn) == "assistant" for turn in as_turns(adapted.source.get("prompt")) or ()):
        adapted.used.discard("prompt")  # it says which answers not to learn


def adapt_unpaired(record: Record, *, inference: bool = False) -> Adapted:
    """A chat whose last answer, or whose completion, has a `label`: true if it is a good one."""
    adapted = adapt_chat(record, last_only=True, inference=inference)
    name, adapted["label"] = find(record, ("label", "kto_tag"))
    adapted.names["label"] = name
    adapted.used.add(name)
    return adapted


def adapt_context(record: Record, *, apart: bool = False, inference: bool = False) -> Adapted:
    """As `adapt_chat`, with a list of passages as one `context`. One that stays `apart` needs no marker in the chat."""
    adapted = adapt_chat(record, alpaca=False, inference=inference)  # those columns are for the recipe's own template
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


CHAT = BuiltIn(adapt_chat, _COLUMNS, common_names=END_KEYS, needed=NEEDED, differs_in_inference=True)
CONTEXT = BuiltIn(adapt_context, _OWN_COLUMNS, common_names=END_KEYS, needed=NEEDED, differs_in_inference=True)
UNPAIRED = BuiltIn(
    adapt_unpaired,
    (*_COLUMNS, "label", "kto_tag"),
    common_names=END_KEYS,
    needed=Needed(PROMPT_WORDS, _THOUGHTS),
    differs_in_inference=True,
)
