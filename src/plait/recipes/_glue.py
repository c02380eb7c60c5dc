"""OFA's prompts for seven GLUE tasks, over the columns of the Hugging Face data set."""

from __future__ import annotations

from typing import NamedTuple


class Task(NamedTuple):
    prompt: str
    answers: dict[str, str]


def _numbered(no: str, yes: str, answers: tuple[str, str] = ("no", "yes")) -> dict[str, str]:
    return {"0": answers[0], "1": answers[1], no: answers[0], yes: answers[1]}


def _implies(premise: str, hypothesis: str) -> str:
    return f' can text1 " {{{premise}}} " imply text2 " {{{hypothesis}}} "?'


# Copies of the three inference tasks number their labels differently, so only their names are known here.
_ENTAILS = {"not_entailment": "no", "entailment": "yes"}

TASKS = {
    "cola": Task(' is the text " {sentence} " grammatically correct?', _numbered("unacceptable", "acceptable")),
    "sst2": Task(
        ' is the sentiment of text " {sentence} " positive or negative?',
        _numbered("negative", "positive", ("negative", "positive")),
    ),
    "mrpc": Task(
        ' does text1 " {sentence1} " and text2 " {sentence2} " have the same semantics?',
        _numbered("not_equivalent", "equivalent"),
    ),
    "qqp": Task(
        ' is question " {question1} " and question " {question2} " equivalent?', _numbered("not_duplicate", "duplicate")
    ),
    "mnli": Task(_implies("premise", "hypothesis"), {"neutral": "maybe", "entailment": "yes", "contradiction": "no"}),
    "qnli": Task(' does " {sentence} " contain the answer to question " {question} "?', _ENTAILS),
    "rte": Task(_implies("sentence1", "sentence2"), _ENTAILS),
}
