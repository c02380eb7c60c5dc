"""A question with its context and its answers, as in SQuAD 1 and 2."""

from __future__ import annotations

from plait._core.errors import Fault
from plait._fields.rows import Adapted, Record
from plait._reading.squad import LEVELS

COLUMNS = (*LEVELS, "is_impossible", "plausible_answers")


def adapt(record: Record) -> Adapted:
    """A question that `is_impossible` has no answer. Its `plausible_answers` are wrong ones."""
    adapted = Adapted(record)
    adapted.used.update(COLUMNS)
    if record.get("is_impossible") is True:
        answers = record.get("answers")
        if answers and not (isinstance(answers, dict) and not any(answers.values())):
            raise Fault("bad position", "answers", "the question is impossible, yet has an answer", "Correct one")
        adapted["answers"] = []
    return adapted
