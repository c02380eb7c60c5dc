"""Retrieval's layouts and, in inference, a query with candidates that nobody has judged."""

from __future__ import annotations

from plait._adapters import passages
from plait._adapters.aliases import find
from plait._core.errors import Fault
from plait._core.notes import Note
from plait._fields.rows import Adapted, Record, missing

COLUMNS = ("candidates", "passages", "documents", "docs", "ctxs", "hits", "passage", "document")
_UNJUDGED = Note(
    "'candidates' are left out, since they are read only in inference and without positives", "Name them 'negatives'"
)


def adapt(record: Record, *, inference: bool) -> Adapted:
    """Candidates keep their order, even if they have labels, so that scores come back in the file's order."""
    name, candidates = find(record, COLUMNS)
    if inference and candidates is not None and find(record, passages.POSITIVES)[1] is None:
        adapted = Adapted(record)
        adapted.private = ("text", "score")
        adapted.names["query"], adapted["query"] = find(record, passages.QUERY)
        is_list = isinstance(candidates, list | tuple)
        adapted["candidates"] = (
            list(map(passages.as_passage, candidates)) if is_list else passages.as_passage(candidates)
        )
        adapted.names["candidates"] = name
        adapted.used.update((name, adapted.names["query"]))
    else:
        adapted = passages.adapt(record, inference=inference)
        if adapted.get("candidates") is not None:
            adapted.notes.append(_UNJUDGED)
        adapted["candidates"] = None
    # A member may lack the first segment of a pair, as it may a title. A query is not optional.
    if adapted["query"] is None:
        raise missing(adapted.names["query"], record)
    if not str(adapted["query"]).strip():
        raise Fault("empty text", adapted.names["query"], "it is blank", "Fill it in, or skip it with on_error='skip'")
    return adapted
