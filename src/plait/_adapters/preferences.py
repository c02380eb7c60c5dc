"""A chosen and a rejected answer to one prompt."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import takewhile
from typing import Any

from plait._adapters.aliases import find
from plait._adapters.built_in import BuiltIn
from plait._adapters.turns import (
    MESSAGES,
    alpaca_prompt,
    as_turns,
    completed,
    is_same_turn,
    opens_a_conversation,
    past_repeat,
    said,
    use_repeats,
    with_system,
)
from plait._chat.messages import role_of
from plait._core.errors import Fault, nearest
from plait._core.notes import Note
from plait._core.strings import common_start
from plait._core.unread import Needed
from plait._fields.rows import Adapted, Record, missing, paths_in

_COLUMNS = ("prompt", "chosen", "rejected", "system", *MESSAGES, "instruction", "input", "history")
_SIDES = ("chosen", "rejected")
_OTHER_PROMPTS = ("prompt", "question", "query", "input", "context", "problem", "history", "text")
_BEFORE_LAST_WORD = re.compile(r"(?s:.*\W)")

_PART_IN_THE_PROMPT = Note(
    "chosen and rejected first differ in a turn that is not the assistant's",
    "Losses such as DPO's compare two answers to one prompt: correct the record, or drop it with map=",
)


def adapt(record: Record) -> Adapted:
    """To the members `chosen` and `rejected`, each with `messages` or with a plain `completion` of the `prompt`."""
    adapted = Adapted(record)
    adapted.private = ("messages", "completion")
    sides = {side: record[side] for side in _SIDES if record.get(side) is not None}
    if not sides and ("label" in record or "kto_tag" in record):
        raise Fault("missing column", "chosen", "it is missing", "For answers with a label each, pass paired=False")
    turns = {side: as_turns(record[side]) for side in sides}
    has_whole = any(own and opens_a_conversation(own) for own in turns.values())
    prompt = _prompt_turns(adapted, has_whole)
    adapted.names |= {
        f"{side}.{own}": name for side in sides for own, name in (("completion", side), ("prompt", "prompt"))
    }

    if prompt is None and all(own is None for own in turns.values()):
        if record.get("prompt") is None and sides:
            adapted["prompt"], sides = _split_off_prompt(adapted, sides)
        adapted.update({side: [{"completion": text}] for side, text in sides.items()})
        return adapted
    answers = {side: [said("assistant", sides[side])] if own is None else own for side, own in turns.items()}
    if (
        prompt
        and record.get("prompt") is None
        and any(own and is_same_turn(prompt[-1], own[0]) for own in answers.values())
    ):
        prompt = prompt[:-1]  # the conversation was saved with one of the answers at its end
    for side, conversation in _conversations(adapted, prompt, answers).items():
        adapted[side] = [{"messages": with_system(adapted, conversation)}]
    return adapted


def _prompt_turns(adapted: Adapted, has_whole: bool) -> list[Any] | None:
    """None if the prompt is a plain string, or is in the sides themselves."""
    record = adapted.source
    if record.get("prompt") is not None or has_whole:
        return as_turns(record.get("prompt"))
    name, given = find(record, MESSAGES)
    if given is None:
        return alpaca_prompt(adapted)
    adapted.used.add(name)
    return as_turns(given)


def _conversations(adapted: Adapted, prompt: list[Any] | None, answers: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Sides that are whole conversations have their common start as the prompt."""
    text = adapted.source.get("prompt")

    def as_whole(turns: list[Any]) -> list[Any] | None:
        if prompt is None:
            return turns if opens_a_conversation(turns) or (text is None and len(turns) > 1) else None
        repeated = past_repeat(prompt, turns) if opens_a_conversation(turns) else None
        return [*repeated[0], *repeated[1]] if repeated else None

    whole = {side: own for side, turns in answers.items() if (own := as_whole(turns))}
    common = sum(1 for _ in takewhile(bool, map(is_same_turn, *whole.values()))) if len(whole) == 2 else None
    conversations = {}
    for side, turns in answers.items():
        if side in whole:
            turns = whole[side]
            start = len(turns) - 1 if common is None else min(common, len(turns) - 1)
            if role_of(turns[start]) != "assistant":
                adapted.notes.append(_PART_IN_THE_PROMPT)
            use_repeats(adapted, turns, _COLUMNS)
            conversations[side] = completed(turns[:start], turns[start:])
        elif prompt is None and text is None:
            raise missing("prompt", paths_in(adapted.source))
        else:
            adapted.used.add("prompt")
            conversations[side] = completed([said("user", text)] if prompt is None else prompt, turns)
    return conversations


@lru_cache(maxsize=1024)
def _may_be_a_prompt(column: str) -> bool:
    return column in _OTHER_PROMPTS or bool(nearest(column, ["prompt"]))


def _split_off_prompt(adapted: Adapted, sides: dict[str, Any]) -> tuple[str, dict[str, str]]:
    """Two whole strings have their common start as the prompt, up to a word's end, so that no token lies across."""
    record, texts = adapted.source, [text for text in sides.values() if isinstance(text, str)]
    # Two bare answers may start alike by chance, so a column that could be their prompt rules this out.
    has_other = any(_may_be_a_prompt(str(name).lower()) for name in record)
    common = common_start(texts) if len(texts) == 2 and not has_other else ""
    if not common.strip():
        raise missing("prompt", paths_in(record))
    next_letters = {text[len(common) : len(common) + 1] for text in texts}
    ends_a_word = not common[-1].isspace() and all(letter.isspace() or not letter for letter in next_letters)
    words = None if ends_a_word else _BEFORE_LAST_WORD.match(common)
    prompt = (words and words[0].rstrip()) or common
    return prompt, {side: text[len(prompt) :] for side, text in sides.items()}


PREFERENCE = BuiltIn(adapt, _COLUMNS, needed=Needed(frozenset({"system", "context"})))
