"""A query or a source with a group of scored members."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Unpack

from plait._core.arguments import require_count, suggests_options
from plait._encoding.fields import Group, Take, Text, Value
from plait._encoding.spec import Spec
from plait._encoding.text.slot import Escape, Slot
from plait._encoding.text.template import column_names
from plait._encoding.text.tokenizer import Tokenizer, TokenizerLike
from plait._input.adapters import Adapter
from plait.recipes._options import LayoutOptions


@suggests_options
def retrieval(
    tok: TokenizerLike,
    *,
    group_size: int = 8,
    query_max_length: int = 32,
    passage_max_length: int = 144,
    pick: Literal["first", "rotate", "random"] = "random",
    short: Literal["keep", "repeat", "error"] = "keep",
    query_template: str = "{query}",
    passage_template: str = "{text}",
    keep: Sequence[str] = (),
    negative_ranks: Sequence[int | None] | None = None,
    known_positives: bool = True,
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> Spec:
    """`query`, and the group `passages` with `text`, `score` and `score_mask`: one positive, then the negatives.

    A passage with a title is the pair of the two, unless `passage_template` places `{title}` itself. Passages given
    by id come from `tables={"corpus": ...}`.

    Args:
        negative_ranks: Draw negatives only from these places of their list: (10, 50) passes over the first ten.
        known_positives: Let `ops.in_batch_targets` mask every positive that the dataset has for a query.
    """
    require_count("group_size", group_size)
    tok = Tokenizer.of(tok)
    titled = "title" in column_names(passage_template)
    first, second = (passage_template, None) if titled else ("{title}", passage_template)
    passage = Text(
        first,
        tok,
        pair=second,
        max_length=passage_max_length,
        slots={"title": Slot(optional=True)},
        escape=escape,
        **options,
    )
    takes = [
        Take("positives", 1, pick=pick, short="error", table="corpus"),
        Take("negatives", group_size - 1, pick=pick, short=short, optional=True, table="corpus", ranks=negative_ranks),
    ]
    members = {"text": passage, "score": Value("score", "float32", optional=True)}
    fields = {
        "query": Text(query_template, tok, max_length=query_max_length, escape=escape, **options),
        "passages": Group(takes, members, positives_of="query" if known_positives else None),
    }
    return Spec(fields, keep=keep, adapter=Adapter("retrieval"))


@suggests_options
def ranking(
    tok: TokenizerLike,
    *,
    max_candidates: int = 16,
    source_max_length: int = 1024,
    candidate_max_length: int = 120,
    score: str | None = "score",
    sort_first: bool = True,
    source_template: str = "{source}",
    keep: Sequence[str] = (),
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> Spec:
    """`source`, and the group `candidates` with `text`, `score` and `score_mask`: the reference, then the best first.

    `score` is a dotted path in a candidate; with None they keep the file's order. Without `sort_first`, the first
    `max_candidates` in the file are taken and then sorted, as in BRIO. Where the tokenizer ends a text but puts
    nothing before it, as those of T5 and Pegasus do, the pad id goes in front as the decoder's start.
    """
    tok = Tokenizer.of(tok)
    before, after = tok.frames["single"].ids
    start = f"{{#{tok.traits.pad_id}}}" if after and not before else ""
    takes = [
        Take("reference", 1, short="error"),
        Take("candidates", max_candidates, sort=score and f"-{score}", sort_first=sort_first),
    ]
    members = {
        "text": Text(start + "{text}", tok, max_length=candidate_max_length, escape=escape, **options),
        "score": Value(score or "score", "float32", optional=True),
    }
    fields = {
        "source": Text(source_template, tok, max_length=source_max_length, escape=escape, **options),
        "candidates": Group(takes, members),
    }
    return Spec(fields, keep=keep, adapter=Adapter("ranking", {"score": score}))
