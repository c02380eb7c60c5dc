"""A chosen and a rejected answer to one prompt."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import Any

from plait._core.errors import Fault, nearest
from plait._core.strings import common_start
from plait._input.adapters import pairs
from plait._input.adapters.base import BuiltIn, find
from plait._input.adapters.turns import (
    MESSAGES,
    PROMPT_WORDS,
    SYSTEM,
    TOOLS,
    add_tools,
    alpaca_prompt,
    as_turns,
    is_in_prompt,
    is_same_turn,
    mark_repeats_used,
    new_turn,
    opens_a_conversation,
    prompt_columns,
    split_after_prompt,
    with_prompt_marked,
    with_system,
)
from plait._input.messages.metadata import END_KEYS, role_of
from plait._input.records import Adapted, Record, missing, paths_in
from plait._input.unread import Needed

_COLUMNS = ("prompt", "chosen", "rejected", *SYSTEM, *TOOLS, *MESSAGES, "instruction", "input", "history", "question")
_VERDICTS = frozenset({"label", "winner", "tie", "preference", "swapped", "score", "rating", "reward"})
_SIDES = ("chosen", "rejected")
_OTHER_PROMPTS = ("prompt", "question", "query", "input", "context", "problem", "history", "text")
_BEFORE_LAST_WORD = re.compile(r"(?s:.*\W)")


def adapt(record: Record, *, inference: bool = False) -> Adapted:
    """Give the record the members `chosen` and `rejected`, each with `messages` or with a plain `completion`."""
    adapted = Adapted(record)
    adapted.private = ("messages", "completion")
    sides = {side: record[side] for side in _SIDES if record.get(side) is not None}
    if not sides and (pair := pairs.provider_pair(adapted, inference=inference)):
        answers = {"chosen": pair.chosen, "rejected": pair.rejected}
        _add_conversations(adapted, _conversations(adapted, pair.prompt, answers), inference)
    elif not sides and ("label" in record or "kto_tag" in record):
        raise Fault("missing column", "chosen", "it is missing", "For answers with a label each, pass paired=False")
    else:
        _add_sides(adapted, sides, inference)
    add_tools(adapted)
    pairs.check_scores(adapted, inference=inference)
    if not inference and adapted.get("chosen") is not None and _are_equal(adapted["chosen"], adapted.get("rejected")):
        problem = "it is the same as the chosen answer, so neither is the better"
        raise Fault("no preference", "rejected", problem, "Skip such pairs with on_error='skip'")
    return adapted


def _are_equal(one: Any, other: Any) -> bool:
    with suppress(ValueError):  # NumPy arrays within them have no single truth value
        return bool(one == other)
    return False


def _add_sides(adapted: Adapted, sides: dict[str, Any], inference: bool) -> None:
    """Add the answers in the record's own columns `chosen` and `rejected`, as plain texts or as conversations."""
    record = adapted.source
    turns = {side: as_turns(record[side]) for side in sides}
    has_whole = any(own and opens_a_conversation(own) for own in turns.values())
    prompt = _prompt_turns(adapted, has_whole)
    for side in sides:
        adapted.names[f"{side}.completion"] = side
        adapted.names[f"{side}.prompt"] = "prompt"

    if prompt is None and all(own is None for own in turns.values()):
        if record.get("prompt") is None and sides:
            adapted["prompt"], sides = _split_off_prompt(adapted, sides)
        adapted.update({side: [{"completion": text}] for side, text in sides.items()})
        mark_repeats_used(adapted, [new_turn("user", adapted.get("prompt"))], (*_COLUMNS, *prompt_columns(adapted)))
        return
    answers = {side: [new_turn("assistant", sides[side])] if own is None else own for side, own in turns.items()}
    if (
        prompt
        and record.get("prompt") is None
        and any(own and is_same_turn(prompt[-1], own[0]) for own in answers.values())
    ):
        prompt = prompt[:-1]  # the conversation was saved with one of the answers at its end
    _add_conversations(adapted, _conversations(adapted, prompt, answers), inference)


def _add_conversations(adapted: Adapted, conversations: dict[str, list[Any]], inference: bool) -> None:
    """Add each side's conversation as its member. Refuse two sides whose prompts differ."""
    firsts = [next((turn for turn in turns if not is_in_prompt(turn)), None) for turns in conversations.values()]
    differ = len(firsts) == 2 and not is_same_turn(*firsts)
    if differ and not inference and any(role_of(turn) not in ("assistant", None) for turn in firsts):
        problem = "it first differs from the chosen side in a turn that is not the assistant's, so the prompts differ"
        cure = "Correct the record, or skip it with on_error='skip'. For answers judged one by one, pass paired=False"
        raise Fault("two prompts", "rejected", problem, cure)
    for side, turns in conversations.items():
        mark_repeats_used(adapted, turns, (*_COLUMNS, *prompt_columns(adapted)))
        if side == "rejected":  # it may have been rejected because it was broken off
            turns = list(map(_without_finish_reason, turns))
        adapted[side] = [{"messages": with_system(adapted, turns)}]


def _without_finish_reason(turn: Any) -> Any:
    return {key: value for key, value in turn.items() if key not in END_KEYS} if isinstance(turn, dict) else turn


def _prompt_turns(adapted: Adapted, has_whole: bool) -> list[Any] | None:
    """Return the prompt's messages, or None if the prompt is a plain string or is within the sides themselves."""
    record = adapted.source
    if record.get("prompt") is not None or has_whole:
        return as_turns(record.get("prompt"))
    name, given = find(record, MESSAGES)
    if given is None:
        return alpaca_prompt(adapted)
    adapted.used.add(name)
    return as_turns(given)


def _conversations(adapted: Adapted, prompt: list[Any] | None, answers: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Join the prompt with each side's answer. Sides that are whole conversations have their common start as prompt."""
    text = adapted.source.get("prompt")

    def as_whole(turns: list[Any]) -> list[Any] | None:
        if prompt is None:
            return turns if opens_a_conversation(turns) or (text is None and len(turns) > 1) else None
        repeated = split_after_prompt(prompt, turns) if opens_a_conversation(turns) else None
        return [*repeated[0], *repeated[1]] if repeated else None

    whole = {side: own for side, turns in answers.items() if (own := as_whole(turns))}
    common = sum(1 for _ in takewhile(bool, map(is_same_turn, *whole.values()))) if len(whole) == 2 else None
    conversations = {}
    for side, turns in answers.items():
        if side in whole:
            turns = whole[side]
            start = len(turns) - 1 if common is None else min(common, len(turns) - 1)
            mark_repeats_used(adapted, turns, ("prompt", *MESSAGES))
            conversations[side] = with_prompt_marked(turns[:start], turns[start:])
        elif prompt is None and text is None:
            raise missing("prompt", paths_in(adapted.source))
        else:
            adapted.used.add("prompt")
            conversations[side] = with_prompt_marked([new_turn("user", text)] if prompt is None else prompt, turns)
    return conversations


@lru_cache(maxsize=1024)
def _may_be_a_prompt(column: str) -> bool:
    return column in _OTHER_PROMPTS or bool(nearest(column, ["prompt"]))


def _split_off_prompt(adapted: Adapted, sides: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """Split two whole texts into their common start and the rest of each, at a word's end so that no token is split."""
    record = adapted.source
    texts = [text for text in sides.values() if isinstance(text, str)]
    # Two bare answers may start alike by chance, so a column that could be their prompt rules this out.
    has_other = any(_may_be_a_prompt(str(name).lower()) for name in record)
    common = common_start(texts) if len(texts) == 2 and not has_other else ""
    if not common.strip():
        raise missing("prompt", paths_in(record))
    next_letters = {text[len(common) : len(common) + 1] for text in texts}
    ends_a_word = not common[-1].isspace() and all(letter.isspace() or not letter for letter in next_letters)
    prompt = common
    if not ends_a_word and (whole_words := _BEFORE_LAST_WORD.match(common)):
        prompt = whole_words[0].rstrip() or common
    return prompt, {side: text[len(prompt) :] for side, text in sides.items()}


PREFERENCE = BuiltIn(
    adapt,
    (*_COLUMNS, *pairs.COLUMNS, *pairs.SCORES),
    common_names=("completions", *pairs.SCORES),
    needed=Needed(PROMPT_WORDS, _VERDICTS),
    differs_in_inference=True,
)
