"""Retrieval's layouts and, in inference, a query with candidates that nobody has judged."""

from __future__ import annotations

from typing import Any

from plait._adapters import passages
from plait._adapters.aliases import find
from plait._core.errors import Fault
from plait._core.notes import Note
from plait._fields.rows import Adapted, Record, missing

_CANDIDATES = ("candidates", "passages", "documents", "docs", "ctxs", "hits", "passage", "document")
_UNJUDGED = Note(
    "a list of candidates is left out, since it is read only in inference and without negatives", "Name it 'negatives'"
)


def as_passage(passage: Any) -> Any:
    """A passage's own `query` would take the place of its record's."""
    passage = passages.as_passage(passage)
    if isinstance(passage, dict) and "query" in passage:
        return {key: value for key, value in passage.items() if key != "query"}
    return passage


def adapt(record: Record, *, inference: bool) -> Adapted:
    """Candidates keep their order, even if they have labels, so that scores come back in the file's order."""
    name, candidates = find(record, _CANDIDATES)
    is_list = isinstance(candidates, list | tuple)
    has_positives = find(record, passages.POSITIVES)[1] is not None
    if inference and candidates is not None and (not has_positives or (is_list and not passages.has_negatives(record))):
        adapted = Adapted(record)
        adapted.private = ("text", "score")
        adapted.names["query"], adapted["query"] = find(record, passages.QUERY)
        adapted["candidates"], adapted.names["candidates"] = candidates, name
        adapted["positives"] = None
        adapted.used.update((name, adapted.names["query"]))
    else:
        adapted = passages.adapt(record, inference=inference)
        if is_list and name not in adapted.used:
            adapted.notes.append(_UNJUDGED)
        adapted["candidates"] = None
    for role in ("positives", "negatives", "candidates"):
        members = adapted.get(role)
        adapted[role] = list(map(as_passage, members)) if isinstance(members, list | tuple) else as_passage(members)
    # A member may lack the first segment of a pair, as it may a title. A query is not optional.
    if adapted["query"] is None:
        raise missing(adapted.names["query"], record)
    if not str(adapted["query"]).strip():
        raise Fault("empty text", adapted.names["query"], "it is blank", "Fill it in, or skip it with on_error='skip'")
    return adapted


RERANKING = passages.RETRIEVAL._replace(
    record=adapt, columns=(*passages.RETRIEVAL.columns, *_CANDIDATES), table_row=as_passage
)
