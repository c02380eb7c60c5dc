"""A question with its context and its answers, as in SQuAD 1 and 2."""

from __future__ import annotations

from plait._core.errors import Fault
from plait._input.adapters.built_in import BuiltIn
from plait._input.reading.reshaping.squad import LEVELS
from plait._input.records import Adapted, Record
from plait._input.unread import is_filled

_COLUMNS = (*LEVELS, "is_impossible", "plausible_answers")


def adapt(record: Record, *, inference: bool) -> Adapted:
    """A question that `is_impossible` has no answer. Its `plausible_answers` are wrong ones."""
    adapted = Adapted(record)
    adapted.used.update(_COLUMNS)
    if isinstance(question := record.get("question"), str):
        adapted["question"] = question.lstrip()  # some in SQuAD open with more spaces than a row has room for
    answers = record.get("answers")
    has_answer = any(answers.values()) if isinstance(answers, dict) else is_filled(answers)
    if record.get("is_impossible") is False and not (has_answer or inference):
        raise Fault("bad position", "answers", "the question is not impossible, yet has no answer", "Correct one")
    if record.get("is_impossible") is True:
        if has_answer:
            raise Fault("bad position", "answers", "the question is impossible, yet has an answer", "Correct one")
        adapted["answers"] = []
    return adapted


EXTRACTION = BuiltIn(adapt, _COLUMNS, common_names=_COLUMNS, layout="squad", differs_in_inference=True)
