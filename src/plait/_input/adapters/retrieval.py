"""Retrieval data as SimLM, FlagEmbedding, Tevatron, DPR and sentence-transformers keep it."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from plait._core.errors import Fault, show
from plait._input.adapters.base import BuiltIn, as_list, find, refuse_misspelt, spelling
from plait._input.adapters.grades import grade_of, graded, own_grades, require_right_roles
from plait._input.records import Adapted, Record
from plait._input.unread import Needed, is_filled

QUERY = ("query", "anchor", "question", "query_text")
POSITIVES = ("positives", "pos", "positive_passages", "positive", "positive_ctxs", "positive_document_ids")
_NEGATIVES = (
    *("negatives", "neg", "negative_passages", "negative", "hard_negatives"),
    *("hard_negative_ctxs", "negative_ctxs", "negative_document_ids"),
)
_ALL_SCORES = ("teacher_scores", "scores")
_SCORES = ("pos_scores", "neg_scores", *_ALL_SCORES)
_NUMBERED = re.compile(r"negative[ _]?(\d{1,6})", re.IGNORECASE)

# sentence-transformers' miner keeps the name of the data set's second column, and may put negatives there too.
_SECOND_COLUMNS = ("passage", "document", "context", "answer")
_LISTS = ("documents", "docs", "passages")
_LABELS = ("labels", "label")
_OTHER_SCORES = ("score", *_LABELS)
_POSITIVE_SCORES = ("pos_scores", "pos_score", "positive_scores", "positive_score")
_NEGATIVE_SCORES = ("neg_scores", "neg_score", "negative_scores", "negative_score")
_ANY_SCORES = frozenset({*_ALL_SCORES, *_OTHER_SCORES, *_POSITIVE_SCORES, *_NEGATIVE_SCORES})
RUN = "run"  # the column in which `judged_queries` lists the passages that a retriever found
_COMMON_NAMES = (*_SECOND_COLUMNS, *_LISTS, "contents", "answers", RUN)
_KNOWN = frozenset({*QUERY, *POSITIVES, *_NEGATIVES, "negative_1", *_ANY_SCORES, *_COMMON_NAMES})
PASSAGE_LISTS = ("candidates", *_LISTS, "ctxs", "contexts", "paragraphs", "hits")
TRAINING_WORDS = frozenset(
    {"neg", "negative", "pos", "positive", "distractor", *PASSAGE_LISTS}
    | {"rel", "relevance", "relevant", "irrelevant", "selected", "label", "score", "similarity", "margin", "grade"}
    | {"impossible", "answerable", "duplicate", "clicked"}
)
_HINTS = {
    "prompt": "It is FlagEmbedding's query instruction. To use it, pass query_template='{prompt} {query}'",
    "title": "If it is the passage's, make that an object with a 'title' and a 'text', with map=",
}


@dataclass
class _Side:
    """The positives or the negatives, and their scores, each with the name of its column."""

    name: str
    passages: Any
    scores: list[Any] = field(default_factory=list)
    score_name: str = ""

    def __len__(self) -> int:
        return 1 if type(self.passages) is dict else len(as_list(self.passages))

    def select(self, chosen: list[int]) -> _Side:
        passages = as_list(self.passages)
        scores = [self.scores[number] for number in chosen] if self.scores else []
        return _Side(self.name, [passages[number] for number in chosen], scores, self.score_name)


def adapt(record: Record, *, inference: bool) -> Adapted:
    """Give the record `query`, `positives` and `negatives`, whose passages have a `text` or an id."""
    adapted = Adapted(record)
    adapted.private = ("text", "score")
    adapted.has_positives = True
    adapted.names["query"], adapted["query"] = _find_filled(adapted, QUERY)
    positives, negatives = _positives(adapted, inference), _negatives(adapted)
    adapted.used.update((adapted.names["query"], positives.name, negatives.name, RUN))
    _add_scores(adapted, positives, negatives)
    if not len(negatives) and len(positives):
        positives, negatives = _split_by_labels(adapted, positives, inference) or (positives, negatives)
    if not inference:
        _check_roles(positives, negatives)
        refuse_blank(adapted["query"], adapted.names["query"])
        _refuse_unanswered(record, positives)

    for role, side in (("positives", positives), ("negatives", negatives)):
        adapted[role] = _members(side)
        adapted.names[role] = side.name
        if side.scores:
            adapted.names[f"{role}.score"] = side.score_name
        if not (type(side.passages) is dict or isinstance(next(iter(as_list(side.passages)), None), dict)):
            adapted.names[f"{role}.text"] = side.name
    return adapted


def as_passage(passage: Any) -> Any:
    """Return the passage, with its `contents` as its `text` if it has no text."""
    if isinstance(passage, dict) and passage.get("text") is None and "contents" in passage:
        return {**passage, "text": passage["contents"]}
    return passage


def refuse_blank(text: Any, column: str) -> None:
    if isinstance(text, str) and not text.strip():
        raise Fault("empty text", column, "it is blank", "Fill it in, or skip it with on_error='skip'")


def has_negatives(record: Record) -> bool:
    return any(is_filled(record.get(name)) for name in (*_NEGATIVES, *_numbered(tuple(record))))


def _find_filled(adapted: Adapted, aliases: tuple[str, ...]) -> tuple[str, Any]:
    """Find a column as `find` does, but pass over an empty text or list if a later alias has a value."""
    name, value = find(adapted.source, aliases)
    if value is not None and not is_filled(value):
        for other in aliases:
            if is_filled(adapted.source.get(other)):
                return other, adapted.source[other]
    return name, value


def _positives(adapted: Adapted, inference: bool) -> _Side:
    record = adapted.source
    is_judged = any(is_filled(record.get(name)) for name in (*_LABELS, "scores"))
    lists = _LISTS if is_judged else ()
    side = _Side(*_find_filled(adapted, (*POSITIVES, *lists, *_SECOND_COLUMNS)))
    if side.name != "answer" or not any(is_filled(record.get(name)) for name in PASSAGE_LISTS):
        return side
    if inference:
        return _Side(POSITIVES[0], None)
    problem = "it would be the positive, though the record has a list of passages too"
    cure = "Give the name 'positive' to the right one with Source(rename=), or leave the list out with drop="
    raise Fault("wrong role", "answer", problem, cure)


def _negatives(adapted: Adapted) -> _Side:
    record = adapted.source
    side = _Side(*_find_filled(adapted, _NEGATIVES))
    if side.name == "hard_negative_ctxs":
        adapted.used.add("negative_ctxs")  # these are random passages, which DPR itself leaves out
    if numbered := _numbered(tuple(record)):
        adapted.used.update([side.name, *numbered])
        texts = [text for name in numbered for text in as_list(record[name])]
        return _Side(side.name if len(side) else "negative_*", [*as_list(side.passages), *texts])
    if side.passages is None:
        refuse_misspelt(record, _NEGATIVES, _KNOWN)
    return side


def _add_scores(adapted: Adapted, positives: _Side, negatives: _Side) -> None:
    """Give each side its scores: from a column of its own, or from one list over the positives and the negatives."""
    record = adapted.source
    if _ANY_SCORES.isdisjoint(record):
        refuse_misspelt(record, _SCORES, _KNOWN)
        return
    for side, aliases in ((positives, _POSITIVE_SCORES), (negatives, _NEGATIVE_SCORES)):
        side.score_name, scores = find(record, aliases)
        side.scores = as_list(scores)
        adapted.used.add(side.score_name)
    if positives.scores and negatives.scores:
        return
    name, scores = find(record, _ALL_SCORES)
    if not as_list(scores) and len(negatives):  # under these names, a list of another length holds margins
        count = len(positives) + len(negatives)
        name = next((name for name in _OTHER_SCORES if len(as_list(record.get(name))) == count), name)
        scores = record.get(name)
    if as_list(scores) and not (positives.scores or negatives.scores):
        adapted.used.add(name)
        positives.score_name = negatives.score_name = name
        positives.scores = as_list(scores)[: len(positives)]
        negatives.scores = as_list(scores)[len(positives) :]
    else:
        refuse_misspelt(record, _SCORES, _KNOWN)


def _split_by_labels(adapted: Adapted, side: _Side, inference: bool) -> tuple[_Side, _Side] | None:
    """Split sentence-transformers' labelled pairs and lists into positives and negatives. Return None without labels.

    In a list that has scores instead of labels, the first passage is the positive.
    """
    name, given = find(adapted.source, _LABELS)
    labels = [spelling(label) for label in as_list(given)] if is_filled(given) else []
    if not labels and side.score_name == "scores" and len(side.scores) == len(side) > 1:
        _require_positive_first(side)
        labels = ["1", *["0"] * (len(side) - 1)]
    labels = [{"true": "1", "false": "0"}.get(label.lower(), label) for label in labels]
    are_binary = set(labels) <= {"0", "1"}
    if not labels or (len(labels) == 1 and not (are_binary and len(side) == 1)):
        return None  # one number may be a class or a similarity, and is refused as unread
    adapted.used.add(name)
    if len(labels) != len(side) or len(side.scores) not in (0, len(side)) or not are_binary:
        problem = f"it must give 1 or 0 for each of the {len(side)} passages in {side.name!r}, not {show(given)}"
        raise Fault("wrong label", name, problem, "Convert it with map=")
    if "1" not in labels and not inference:
        problem = f"the label {show(given)} leaves the query with no positive"
        cure = "Group a query's pairs into one record, or skip them with on_error='skip'"
        raise Fault("no positive", name, problem, cure)
    ones, zeros = ([number for number, label in enumerate(labels) if label == wanted] for wanted in "10")
    return side.select(ones), side.select(zeros)


def _require_positive_first(side: _Side) -> None:
    """Refuse a scored list whose first passage may not be its only positive.

    sentence-transformers' miner puts the positive first. Other files grade their passages, or list several positives.
    """
    if side.name in POSITIVES and side.name != "positive":
        problem = f"it scores {len(side)} passages in {side.name!r} and no negative, so any may be one"
        cure = f"If all are, rename it to 'pos_scores'. If only the first is, rename {side.name!r} to 'positive'"
        raise Fault("wrong role", "scores", problem, cure)
    first, *others = scores = [grade_of(score) or 0.0 for score in side.scores]
    if first <= max(others) and (side.name in _LISTS or all(score.is_integer() for score in scores)):
        problem = f"the first passage in {side.name!r} would be the only positive, but its score is not the highest"
        raise Fault("wrong role", "scores", problem, "Add 'labels' with map=: 1 for a positive, 0 for a negative")


def _check_roles(positives: _Side, negatives: _Side) -> None:
    names = positives.name, negatives.name
    require_right_roles(names, own_grades(positives.passages), own_grades(negatives.passages))
    if positives.score_name in _LABELS and {*map(grade_of, [*positives.scores, *negatives.scores])} <= {0, 1}:
        require_right_roles(names, graded(positives.scores), graded(negatives.scores))
    for index, passage in enumerate(as_list(positives.passages)):
        refuse_blank(passage, f"{positives.name}[{index}]")


def _refuse_unanswered(record: Record, positives: _Side) -> None:
    """Refuse a context as the positive if it does not answer the question, which SQuAD 2 shows by empty `answers`."""
    answers = record.get("answers")
    if positives.name == "context" and isinstance(answers, dict) and not any(map(is_filled, answers.values())):
        problem = "it would be the positive, though it has none of the question's 'answers'"
        raise Fault("wrong role", "context", problem, "Skip such records with on_error='skip'")


def _members(side: _Side) -> Any:
    """Return a side's passages with their scores, in a form that a Take reads."""
    passages, scores = side.passages, side.scores
    bare = "id" if side.name.endswith("_ids") else "text"
    if not scores and (passages is None or bare == "text"):
        if isinstance(passages, list) and passages and isinstance(passages[0], dict):
            return list(map(as_passage, passages))
        return as_passage(passages)
    passages = as_list(passages)
    if scores and len(scores) != len(passages):
        problem = f"it gives {len(scores)} scores for the {len(passages)} passages in {side.name!r}"
        raise Fault("unequal lists", side.score_name, problem, "Give one score for each passage")
    if not any(isinstance(passage, dict) for passage in passages):
        return {bare: passages, "score": scores or None}
    members = [as_passage(passage) if isinstance(passage, dict) else {bare: passage} for passage in passages]
    return [member | {"score": score} for member, score in zip(members, scores, strict=True)] if scores else members


@lru_cache(maxsize=256)
def _numbered(columns: tuple[str, ...]) -> list[str]:
    """List the columns such as `negative_1` and `negative_2`, in the order of their numbers."""
    numbers = {column: int(match[1]) for column in columns if (match := _NUMBERED.fullmatch(str(column)))}
    return sorted(numbers, key=numbers.__getitem__)


RETRIEVAL = BuiltIn(
    adapt,
    tuple(sorted({*_KNOWN, *PASSAGE_LISTS})),
    common_names=(*_COMMON_NAMES, *PASSAGE_LISTS),
    needed=Needed(in_training=TRAINING_WORDS),
    hints=_HINTS,
    table_row=as_passage,
    differs_in_inference=True,
    split_by="query",
)
