"""Chats, and prompts with completions."""

from __future__ import annotations

from typing import Any

from plait._input.adapters.base import BuiltIn, find, joined, refuse_misspelt
from plait._input.adapters.turns import (
    ALPACA,
    MESSAGES,
    PROMPT_WORDS,
    RESPONSES,
    SYSTEM,
    TOOLS,
    add_tools,
    alpaca_prompt,
    as_turns,
    is_in_prompt,
    mark_repeats_used,
    new_turn,
    opens_a_conversation,
    prompt_columns,
    query_prompt,
    responses_turns,
    split_after_prompt,
    with_prompt_marked,
    with_system,
)
from plait._input.messages.metadata import END_KEYS, refuse_broken_off, role_of
from plait._input.records import Adapted, Record
from plait._input.unread import JUDGMENTS, Needed, is_filled

_OWN_COLUMNS = (*MESSAGES, "prompt", "completion", *SYSTEM, *TOOLS, *END_KEYS)
_ANSWERS = ("completion", "output", "response")
_COLUMNS = (*_OWN_COLUMNS, *ALPACA, *RESPONSES, "query", "response", "question")
_OFTEN_MISSPELT = tuple(name for name in MESSAGES if name != "contents")  # "content" is no slip for "contents"
_THOUGHTS = frozenset({"reasoning", "thinking"})
_VERDICTS = frozenset(
    {"chosen", "rejected", "correct", "correctness", "success", "resolved", "passed", "accepted", "valid", "verified"}
    | {"feedback", "thumbs", "train", "trainable", "masked"}
)
NEEDED = Needed(PROMPT_WORDS, JUDGMENTS | _THOUGHTS | _VERDICTS)


def adapt_chat(record: Record, *, alpaca: bool = True, last_only: bool = False, inference: bool = False) -> Adapted:
    """Give the record `messages`, unless its prompt and its completion are plain strings.

    With `alpaca`, also read the columns of Alpaca, of ms-swift and of the Responses API. With `last_only`, only the
    last answer is learnt.
    """
    adapted = Adapted(record)
    name, given = find(record, MESSAGES)
    answer = None
    if given is not None:
        turns = as_turns(given)
        adapted.used.add(name)
    elif alpaca and record.get("prompt") is None and (found := _instruction_turns(adapted)):
        name, answer, turns = found
    else:
        name, answer = "prompt", "completion"
        turns = _prompt_and_completion(adapted)
        if turns is None:
            refuse_misspelt(record, _OFTEN_MISSPELT, _COLUMNS)
    if len(record) > 1:  # with one column, no other can repeat it or hold tools
        _mark_repeats_used(adapted, turns or [new_turn("user", record.get("prompt"))], has_messages=given is not None)
    if inference:
        adapted.used.update(_ANSWERS)
    else:
        for key in END_KEYS:
            refuse_broken_off(key, record.get(key), key, f"leave that column out with Source(drop={[key]})")
    if turns and last_only and not is_in_prompt(turns[0]):
        last = max((number for number, turn in enumerate(turns) if role_of(turn) == "assistant"), default=len(turns))
        turns = with_prompt_marked(turns[:last], turns[last:])
    adapted["messages"] = given if turns is None else with_system(adapted, turns)
    adapted.names["messages"] = name
    if turns and answer and is_filled(record.get(answer)):
        adapted.names[f"messages[{len(adapted['messages']) - 1}]"] = answer
    if len(record) > 1:
        add_tools(adapted)
    return adapted


def _instruction_turns(adapted: Adapted) -> tuple[str, str, list[Any]] | None:
    """Read Responses', Alpaca's or ms-swift's layout. Return the question's and the answer's column, and the turns."""
    if turns := responses_turns(adapted):
        return "input", "output", turns
    for question, answer, read in (("instruction", "output", alpaca_prompt), ("query", "response", query_prompt)):
        if turns := read(adapted):
            adapted.used.add(answer)
            text = adapted.source.get(answer)
            return question, answer, turns if text is None else [*turns, new_turn("assistant", text)]
    return None


def _mark_repeats_used(adapted: Adapted, turns: list[Any], *, has_messages: bool) -> None:
    mark_repeats_used(adapted, turns, (*_COLUMNS, *_THOUGHTS, *prompt_columns(adapted)))
    if has_messages and any(role_of(turn) == "assistant" for turn in as_turns(adapted.source.get("prompt")) or ()):
        adapted.used.discard("prompt")  # a prompt with answers in it says which not to learn, so it must be read


def adapt_unpaired(record: Record, *, inference: bool = False) -> Adapted:
    """Read a chat whose last answer, or whose completion, has a `label`: true if the answer is good."""
    adapted = adapt_chat(record, last_only=True, inference=inference)
    name, adapted["label"] = find(record, ("label", "kto_tag"))
    adapted.names["label"] = name
    adapted.used.add(name)
    return adapted


def adapt_context(record: Record, *, apart: bool = False, inference: bool = False) -> Adapted:
    """Read a chat, and join a list of passages into one `context`. A context that stays `apart` needs no marker."""
    adapted = adapt_chat(record, alpaca=False, inference=inference)  # Alpaca's columns may serve a template
    if apart and isinstance(adapted["messages"], list):
        turns = adapted["messages"]
        adapted["messages"] = [_without_marker(turn) if role_of(turn) == "user" else turn for turn in turns]
    adapted["context"] = joined(record.get("context"), "\n\n")
    if "context" not in record:
        refuse_misspelt(record, ("context",), _OWN_COLUMNS)
    return adapted


def _prompt_and_completion(adapted: Adapted) -> list[Any] | None:
    """Join the two columns into one conversation. Return None if neither is a list of messages."""
    record = adapted.source
    prompt, completion = as_turns(record.get("prompt")), as_turns(record.get("completion"))
    if prompt is None and completion is None:
        return None
    adapted.used.add("completion")
    if completion is None:
        completion = [] if record.get("completion") is None else [new_turn("assistant", record["completion"])]
    if opens_a_conversation(completion):
        if prompt is None:
            mark_repeats_used(adapted, completion, ("prompt",))
            return with_prompt_marked(completion[:-1], completion[-1:])
        prompt, completion = split_after_prompt(prompt, completion) or (prompt, completion)
    adapted.used.add("prompt")
    return with_prompt_marked([new_turn("user", record.get("prompt"))] if prompt is None else prompt, completion)


def _without_marker(value: Any) -> Any:
    """Remove the first "{context}" from each text within the value."""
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
