"""Preference pairs as providers store them, and what a pair's scores say of it."""

from __future__ import annotations

from typing import Any, NamedTuple

from plait._core.errors import Fault, show
from plait._input.adapters.base import find
from plait._input.adapters.turns import MESSAGES, as_turns, new_turn
from plait._input.messages.metadata import role_of
from plait._input.records import Adapted
from plait._input.unread import is_filled

COLUMNS = ("rejected_response", "rejected_messages", "preferred_output", "non_preferred_output", "completions")
_SCORE_PAIRS = [
    tuple(form.format(side=side, word=word) for side in ("chosen", "rejected"))
    for word in ("score", "rating", "reward")
    for form in ("{side}_{word}", "{word}_{side}", "{side}-{word}")
]
SCORES = (*(name for pair in _SCORE_PAIRS for name in pair), "margin")


class Pair(NamedTuple):
    """The messages of a prompt and of its two answers. Without a `prompt`, each side is a whole conversation."""

    prompt: list[Any] | None
    chosen: list[Any]
    rejected: list[Any]


def provider_pair(adapted: Adapted, *, inference: bool) -> Pair | None:
    """Read a pair in OpenAI's, ms-swift's, Gemini's or Bedrock's layout. Return None for any other record."""
    record = adapted.source
    if record.get("preferred_output") is not None:
        return _openai_pair(adapted)
    name, given = find(record, MESSAGES)
    turns = as_turns(given)
    if not turns:
        return None
    pair = _swift_pair(adapted, turns) or _gemini_pair(adapted, turns, inference) or _bedrock_pair(turns, name)
    if pair:
        adapted.used.add(name)
    return pair


def check_scores(adapted: Adapted, *, inference: bool) -> None:
    """Refuse a pair whose scores say that the chosen answer is not the better, except in inference."""
    record = adapted.source
    for names in _SCORE_PAIRS:
        chosen, rejected = (_number(record.get(name)) for name in names)
        if chosen is not None and rejected is not None:
            adapted.used.update(names)
            if chosen <= rejected and not inference:
                problem = f"the chosen answer has {chosen:g} and the rejected one {rejected:g}, so it is not the better"
                raise _not_better(names, problem)
    if (margin := _number(record.get("margin"))) is not None and margin < 0 and not inference:
        raise _not_better(("margin",), f"it is {margin:g}, so the chosen answer is not the better")


def _not_better(names: tuple[str, ...], problem: str) -> Fault:
    cure = (
        "Skip such pairs with on_error='skip', or swap their sides with map=. "
        f"If the sides are right as they are, pass Source(drop={list(names)})"
    )
    return Fault("no preference", names[0], problem, cure)


def _number(value: Any) -> float | None:
    try:
        return float(value) if is_filled(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def _openai_pair(adapted: Adapted) -> Pair:
    record = adapted.source
    request = record.get("input")
    prompt = as_turns(request.get("messages")) if isinstance(request, dict) else None
    if not (isinstance(request, dict) and prompt):
        problem = f"beside 'preferred_output' it holds the prompt's 'messages', unlike {show(request)}"
        raise Fault("wrong type", "input", problem, "Correct the record")
    adapted.used.update(("input", "preferred_output", "non_preferred_output"))
    if request.get("tools"):
        adapted["tools"], adapted.names["tools"] = request["tools"], "input.tools"
    return Pair(prompt, _answer(adapted, "preferred_output"), _answer(adapted, "non_preferred_output"))


def _swift_pair(adapted: Adapted, turns: list[Any]) -> Pair | None:
    """Read the messages as the chosen side. A `rejected_response` replaces all that follows their last question."""
    record = adapted.source
    if record.get("rejected_response") is not None:
        adapted.used.add("rejected_response")
        end = max((number + 1 for number, turn in enumerate(turns) if role_of(turn) == "user"), default=0)
        return Pair(turns[:end], turns[end:], _answer(adapted, "rejected_response"))
    if rejected := as_turns(record.get("rejected_messages")):
        adapted.used.add("rejected_messages")
        return Pair(None, turns, rejected)
    return None


def _gemini_pair(adapted: Adapted, turns: list[Any], inference: bool) -> Pair | None:
    completions = adapted.source.get("completions")
    if not isinstance(completions, list):
        return None
    adapted.used.add("completions")
    scores = [_number(each.get("score")) if isinstance(each, dict) else None for each in completions]
    if len(scores) != 2 or scores[0] is None or scores[1] is None:
        problem = f"it must list two objects with a 'score' and a 'completion', not {show(completions)}"
        raise Fault("wrong type", "completions", problem, "Convert it with map=")
    if scores[0] == scores[1] and not inference:
        raise Fault("no preference", "completions", "both have the same score", "Skip such pairs with on_error='skip'")
    ranked = completions if scores[0] >= scores[1] else completions[::-1]
    sides = (each.get("completion") for each in ranked)
    chosen, rejected = ({"role": "model"} | side if isinstance(side, dict) else side for side in sides)
    return Pair(turns, [chosen], [rejected])


def _bedrock_pair(turns: list[Any], column: str) -> Pair | None:
    candidates = turns[-1].get("candidates") if isinstance(turns[-1], dict) else None
    if not isinstance(candidates, list):
        return None
    by_label = {str(each.get("preferenceLabel")).lower(): each for each in candidates if isinstance(each, dict)}
    if len(candidates) != 2 or by_label.keys() != {"preferred", "non-preferred"}:
        problem = "its candidates must be two, whose 'preferenceLabel' is 'preferred' and 'non-preferred'"
        raise Fault("wrong type", f"{column}[{len(turns) - 1}]", problem, "Correct the record")
    chosen, rejected = (
        [new_turn("assistant", by_label[label].get("content"))] for label in ("preferred", "non-preferred")
    )
    return Pair(turns[:-1], chosen, rejected)


def _answer(adapted: Adapted, column: str) -> list[Any]:
    value = adapted.source.get(column)
    if not is_filled(value) and not isinstance(value, str):
        raise Fault("missing column", column, "it is missing", "Fill it in, or skip such records with on_error='skip'")
    return as_turns(value) or [new_turn("assistant", value)]
