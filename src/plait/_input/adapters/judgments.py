"""Queries, judgments and a run, as BEIR and TREC keep them, into records for `recipes.retrieval`."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any

from plait._core.arguments import require_count, suggests_options
from plait._core.errors import Origin, RecordError, SpecError, show
from plait._input.adapters.retrieval import RUN
from plait._input.adapters.trec_files import entries_of_file
from plait._input.reading import SourceLike, Wanted, read_records
from plait._input.records import ID_COLUMNS, id_text

Scores = str | os.PathLike[str] | Mapping[Any, Any]
_ID_COLUMNS = ("query_id", "qid", *ID_COLUMNS)
_TEXT_COLUMNS = ("text", "query", "question")


@suggests_options
def judged_queries(
    queries: SourceLike | Mapping[Any, str], qrels: Scores, *, run: Scores | None = None, min_relevance: int = 1
) -> list[dict[str, Any]]:
    """Return a record for each judged query: its `query_id`, its `query`, and its `positives` and `negatives` by id.

        records = plait.judged_queries("queries.jsonl", "qrels/train.tsv", run="bm25.trec")
        data = plait.prepare(records, spec, tables={"corpus": "corpus.jsonl"})

    Args:
        queries: A source whose records have an id and a text, or a mapping from ids to texts.
        qrels: A file of judgments in BEIR's or TREC's form, or `{query: {passage: relevance}}`.
        run: A TREC run, or `{query: {passage: score}}`, or `{query: [passage, ...]}` from the best down. Its passages
            that are no positives become the negatives, in that order. After them come those judged irrelevant.
            Each record also has them all as its `run`, which is what `recipes.reranking` scores in inference.
        min_relevance: The least relevance that makes a passage a positive. The most relevant positives come first.
    """
    require_count("min_relevance", min_relevance, least=0)
    texts = _texts(queries)
    judged = _ranked("qrels", qrels)
    retrieved = {} if run is None else _ranked("run", run)
    if unknown := [query for query in judged if query not in texts]:
        problem = f"{len(unknown):,} of its queries are not among the queries, such as {show(unknown[0])}"
        raise RecordError("qrels", None, problem, "Give the queries of the same collection")
    if run is not None:
        _require_same_ids(judged, retrieved)
    records = []
    for query, relevance in judged.items():
        positives = [passage for passage, level in relevance.items() if level >= min_relevance]
        others = dict.fromkeys([*retrieved.get(query, ()), *relevance])
        negatives = [passage for passage in others if relevance.get(passage, -math.inf) < min_relevance]
        members = {"positives": {"id": positives}, "negatives": {"id": negatives}}
        if run is not None:
            members[RUN] = {"id": list(retrieved.get(query, ()))}
        records.append({"query_id": query, "query": texts[query], **members})
    return records


def _require_same_ids(judged: Mapping[str, Collection[str]], retrieved: Mapping[str, Collection[str]]) -> None:
    """Refuse a run whose ids do not match the judgments'. It may have other queries too, and may lack some."""
    _refuse_other_spelling("query", judged, retrieved)
    if judged and judged.keys().isdisjoint(retrieved):
        problem = f"it has none of the judged queries, such as {show(next(iter(judged)))}"
        raise RecordError("run", None, problem, "Give a run of the same queries")
    for query, passages in judged.items():
        _refuse_other_spelling("passage", passages, retrieved.get(query, ()))


def _refuse_other_spelling(what: str, judged: Collection[str], retrieved: Collection[str]) -> None:
    """Refuse an id that the run writes differently, since its positive would be taken for a negative."""
    missed = {_unpadded(id): id for id in judged if id not in retrieved}
    if not missed:
        return
    for id in retrieved:
        if id not in judged and (twin := missed.get(_unpadded(id))):
            problem = f"the {what} {show(id)} is written {show(twin)} in the qrels"
            raise RecordError("run", None, problem, "Write the ids alike in both")


def _unpadded(id: str) -> str:
    """Undo what a spreadsheet or pandas does to an id: "007", "7 " and "7.0" all give "7"."""
    return id.strip().removesuffix(".0").lstrip("0")


def _texts(queries: Any) -> dict[str | None, Any]:
    """Return each query's text by its id."""
    if isinstance(queries, Mapping):
        return {id_text(id): text for id, text in queries.items()}
    names = frozenset({*_ID_COLUMNS, *_TEXT_COLUMNS})
    texts: dict[str | None, Any] = {}
    wanted = Wanted(names, watches=lambda _: False, as_text=names, as_given=frozenset(), has_chats=False)
    for origin, record in read_records(queries, wanted):
        id, text = (_first_of(record, columns, origin) for columns in (_ID_COLUMNS, _TEXT_COLUMNS))
        if texts.setdefault(id_text(id), text) != text:
            raise RecordError(str(origin), "id", f"another query has the id {show(id)}", "Give each its own")
    return texts


def _first_of(record: Mapping[str, Any], columns: tuple[str, ...], origin: Origin) -> Any:
    for column in columns:
        if record.get(column) is not None:
            return record[column]
    cure = "For a file with no header, pass plait.Source(path, columns=['id', 'text'])"
    raise RecordError(str(origin), None, f"it has none of the columns {show(columns)}", cure)


def _ranked(kind: str, given: Scores) -> dict[str, dict[str, float]]:
    """Return each query's passages with their scores, from the highest down. Ties keep their order."""
    scores: dict[str, dict[str, float]] = {}
    if not isinstance(given, str | os.PathLike | Mapping):
        raise SpecError(f"{kind} must be a file, or a mapping from each query to its passages, not {show(given)}.")
    entries = _of_mapping(kind, given) if isinstance(given, Mapping) else entries_of_file(kind, os.fspath(given))
    for where, query, passage, score in entries:
        query, passage = id_text(query), id_text(passage)
        if query is None or passage is None or not isinstance(score, Real) or math.isnan(score):
            raise RecordError(where, None, "it needs a query's id, a passage's id and a number", "Correct it")
        earlier = scores.setdefault(query, {}).setdefault(passage, float(score))
        if earlier != score and kind == "qrels":
            raise RecordError(where, None, f"{show(passage)} was judged {earlier:g} for this query before", "Keep one")
        scores[query][passage] = max(earlier, float(score))
    return {query: dict(sorted(own.items(), key=lambda item: -item[1])) for query, own in scores.items()}


def _of_mapping(kind: str, given: Mapping[Any, Any]) -> Iterator[tuple[str, Any, Any, Any]]:
    """Yield the entries of a mapping, in the form in which `entries_of_file` yields those of a file."""
    for query, passages in given.items():
        if isinstance(passages, list | tuple | set):  # a list of judgments holds the positives
            passages = sorted(passages, key=str) if isinstance(passages, set) else list(dict.fromkeys(passages))
            passages = {passage: 1 if kind == "qrels" else -rank for rank, passage in enumerate(passages)}
        if not isinstance(passages, Mapping):
            raise SpecError(f"{kind}[{show(query)}] must be a list of ids, or ids with scores, not {show(passages)}.")
        yield from ((f"{kind}[{show(query)}]", query, passage, score) for passage, score in passages.items())
