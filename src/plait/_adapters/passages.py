"""Retrieval data as SimLM, FlagEmbedding, Tevatron, DPR and sentence-transformers keep it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from plait._adapters.aliases import as_list, find, refuse_misspelt
from plait._core.errors import Fault
from plait._fields.rows import Adapted, Record

_QUERY = ("query", "anchor", "question", "query_text")
_POSITIVES = ("positives", "pos", "positive_passages", "positive", "positive_ctxs", "positive_document_ids")
_NEGATIVES = (
    *("negatives", "neg", "negative_passages", "negative", "hard_negatives"),
    *("hard_negative_ctxs", "negative_ctxs", "negative_document_ids"),
)
_ALL_SCORES = ("teacher_scores", "scores")
_SCORES = ("pos_scores", "neg_scores", *_ALL_SCORES)
_NUMBERED = re.compile(r"negative[ _]?(\d{1,6})", re.IGNORECASE)
COLUMNS = (*_QUERY, *_POSITIVES, *_NEGATIVES, *_SCORES, "negative_1", "contents")


def adapt(record: Record) -> Record:
    """To `query`, `positives` and `negatives`, whose members have a `text` or an id, and maybe `title` and `score`."""
    query_name, query = find(record, _QUERY)
    positives_name, positives = find(record, _POSITIVES)
    negatives_name, negatives = find(record, _NEGATIVES)
    if numbered := _numbered(tuple(record)):
        negatives_name = negatives_name if as_list(negatives) else "negative_*"
        negatives = [*as_list(negatives), *(text for name in numbered for text in as_list(record[name]))]
    elif negatives is None:
        refuse_misspelt(record, _NEGATIVES, COLUMNS)

    score_names = ["pos_scores", "neg_scores"]
    scores = [record.get(name) for name in score_names]
    all_name, all_scores = find(record, _ALL_SCORES)
    if all(own is None for own in scores) and as_list(all_scores):
        count, score_names = len(as_list(positives)), [all_name, all_name]
        scores = [as_list(all_scores)[:count], as_list(all_scores)[count:]]
    elif any(own is None for own in scores):
        refuse_misspelt(record, _SCORES, (*COLUMNS, "score"))

    # The other columns stay for templates, but for two that a passage would inherit.
    columns = {name: value for name, value in record.items() if name not in ("text", "score")} | {"query": query}
    names = {"query": query_name}
    sides = [("positives", positives_name, positives), ("negatives", negatives_name, negatives)]
    for (role, name, passages), own, score_name in zip(sides, scores, score_names, strict=True):
        columns[role], names[role] = _members(passages, as_list(own), name, score_name), name
        if as_list(own):
            names[f"{role}.score"] = score_name
        if not isinstance(next(iter(as_list(passages)), None), dict):
            names[f"{role}.text"] = name
    return Adapted(columns, names, record)


def as_passage(passage: Any) -> Any:
    if isinstance(passage, dict) and passage.get("text") is None and "contents" in passage:
        return {**passage, "text": passage["contents"]}
    return passage


def _members(passages: Any, scores: list[Any], name: str, score_name: str) -> Any:
    if not scores or passages is None:
        has_objects = isinstance(passages, list) and passages and isinstance(passages[0], dict)
        return list(map(as_passage, passages)) if has_objects else as_passage(passages)
    passages = as_list(passages)
    if len(scores) != len(passages):
        problem = f"it gives {len(scores)} scores for the {len(passages)} passages in {name!r}"
        raise Fault("unequal lists", score_name, problem, "Give one score for each passage")
    if not any(isinstance(passage, dict) for passage in passages):
        return {"text": passages, "score": scores}
    members = (passage if isinstance(passage, dict) else {"text": passage} for passage in passages)
    return [as_passage(member) | {"score": score} for member, score in zip(members, scores, strict=True)]


@lru_cache(maxsize=256)
def _numbered(columns: tuple[str, ...]) -> list[str]:
    numbers = {column: int(match[1]) for column in columns if (match := _NUMBERED.fullmatch(str(column)))}
    return sorted(numbers, key=numbers.__getitem__)
