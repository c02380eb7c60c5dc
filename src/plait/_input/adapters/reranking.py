"""Retrieval's layouts and, in inference, a query with candidates that nobody has judged."""

from __future__ import annotations

from typing import Any

from plait._core.errors import Fault, show
from plait._input.adapters import retrieval
from plait._input.adapters.base import as_list, find
from plait._input.adapters.grades import graded, own_grades
from plait._input.member_lists import read_members
from plait._input.records import COUNTS_AS, Adapted, Record, id_of, id_text, lookup, missing
from plait._input.unread import Needed, is_filled

_LISTS = ("candidates", "passages", "documents", "docs", "ctxs", "hits")
_CANDIDATES = (*_LISTS, "passage", "document")


def as_passage(passage: Any) -> Any:
    """Read a passage as retrieval does, but without its own `query`, which would hide the record's query."""
    passage = retrieval.as_passage(passage)
    if isinstance(passage, dict) and "query" in passage:
        return {key: value for key, value in passage.items() if key != "query"}
    return passage


def adapt(record: Record, *, inference: bool) -> Adapted:
    """Read the record as retrieval does or, in inference, as `candidates`, which keep the file's order."""
    if inference and (column := _candidates_column(record)):
        adapted = _with_candidates(record, column)
    else:
        adapted = retrieval.adapt(record, inference=inference)
        if is_filled(record.get("candidates")):  # the other lists are refused as unread columns
            problem = "they are read only in inference, and there only without negatives"
            cure = "If they are negatives, say so with Source(rename={'negatives': 'candidates'}), or else drop= them"
            raise Fault("unread column", "candidates", problem, cure)
    for role in ("positives", "negatives"):
        members = adapted.get(role)
        adapted[role] = list(map(as_passage, members)) if isinstance(members, list | tuple) else as_passage(members)
    # A field lets a member lack the first segment of a pair, as for a title. So a missing query is refused here.
    if adapted["query"] is None:
        raise missing(adapted.names["query"], record)
    retrieval.refuse_blank(adapted["query"], adapted.names["query"])
    return adapted


def _candidates_column(record: Record) -> str | None:
    """Return the column with the passages to score, if any. A run is taken without the judged passages it missed."""
    if isinstance(lookup(record, f"{retrieval.RUN}.id"), list):
        return retrieval.RUN
    name, candidates = find(record, _CANDIDATES)
    is_whole_list = isinstance(candidates, list | tuple) and not retrieval.has_negatives(record)
    return name if candidates is not None and (is_whole_list or find(record, retrieval.POSITIVES)[1] is None) else None


def _with_candidates(record: Record, column: str) -> Adapted:
    adapted = Adapted(record)
    adapted.private = ("text", "score")
    adapted.names["query"], adapted["query"] = find(record, retrieval.QUERY)
    adapted.names["candidates"] = column
    adapted.used.update((column, adapted.names["query"]))
    members = read_members(record[column], column)
    if not members.size:
        raise Fault("too few members", column, "it has no candidates", "Add some, or skip it with on_error='skip'")
    candidates = [dict(as_passage(member)) for member in members.as_objects()]
    if not members.objects:
        adapted.names["candidates.text"] = column
    for index, grade in _grades(adapted, candidates).items():
        candidates[index][COUNTS_AS] = "positives" if grade > 0 else "negatives"
    if scores := _one_for_each(adapted, ("scores", "score"), len(candidates)):
        for candidate, score in zip(candidates, scores, strict=True):
            candidate["score"] = score
    # Parallel lists keep their form, since only there may a bare value be an id.
    adapted["candidates"] = candidates if members.objects else _as_lists(candidates)
    adapted["positives"] = None
    if column == retrieval.RUN:
        adapted["negatives"] = None
    return adapted


def _grades(adapted: Adapted, candidates: list[dict[str, Any]]) -> dict[int, float]:
    """Grade the candidates by a list of labels, or else by the record's positives, or else by their own judgments."""
    if labels := _one_for_each(adapted, ("labels", "label"), len(candidates)):
        return graded(labels)
    name, given = find(adapted.source, retrieval.POSITIVES)
    if given is None:
        return own_grades(candidates)
    adapted.used.add(name)
    positives = set().union(*(_names_of(as_passage(member)) for member in read_members(given, name).as_objects()))
    return {index: float(not positives.isdisjoint(_names_of(each))) for index, each in enumerate(candidates)}


def _one_for_each(adapted: Adapted, aliases: tuple[str, ...], count: int) -> list[Any]:
    """Return a column that has a value for each of `count` candidates, or an empty list if the record has none."""
    name, given = find(adapted.source, aliases)
    adapted.used.add(name)
    values = as_list(given) if is_filled(given) else []
    if len(values) not in (0, count):
        problem = f"it must have an entry for each of the {count} candidates, unlike {show(given)}"
        raise Fault("unequal lists", name, problem, "Correct it, or leave it out with Source(drop=)")
    return values


def _names_of(passage: Record) -> set[str]:
    """Return what identifies a passage: its id, and its text, since a bare value may be an id."""
    return {name for name in (id_of(passage), id_text(passage.get("text"))) if name}


def _as_lists(members: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [member.get(key) for member in members] for key in set().union(*members)}


RERANKING = retrieval.RETRIEVAL._replace(
    adapt=adapt,
    needed=Needed(frozenset(_LISTS), retrieval.TRAINING_WORDS),
    table_row=as_passage,
)
