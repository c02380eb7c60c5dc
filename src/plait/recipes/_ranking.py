"""Recipes for a query or a source text with a group of passages or candidates to rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Unpack

import plait

if TYPE_CHECKING:
    from plait._encoding.text.slot import Escape
    from plait._encoding.text.tokenizer import TokenizerLike
    from plait.recipes._options import LayoutOptions

_SIDE_BY_SIDE = "Query: {query}\nPassage: {text}"
_QUESTION = _SIDE_BY_SIDE + "\nDoes the passage answer the query?\nAnswer:"
_YES = ("yes", "y", "true", "1", "relevant", "related", "correct", "good", "positive")
_NO = ("no", "n", "false", "0", "irrelevant", "unrelated", "incorrect", "bad", "negative")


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
) -> plait.Spec:
    """Train a bi-encoder. A batch has `query`, and the group `passages` with `text`, `score` and `score_mask`.

    A query's positive comes first, and then its negatives. Passages given by id come from `tables={"corpus": ...}`.

    Args:
        group_size: The number of passages for each query, the positive included.
        query_max_length: The most tokens in a query.
        passage_max_length: The most tokens in a passage, its title included.
        pick: Draw passages at "random" each epoch, "rotate" through them, or always take the "first" ones.
        short: With too few negatives, "keep" the group short, "repeat" them, or raise an "error".
        query_template: The query's text, such as "query: {query}".
        passage_template: The passage's text. A title and this text are a pair, unless it has `{title}` itself.
        negative_ranks: Draw negatives only from this range of their list: (10, 50) passes over the first ten.
        known_positives: Let `ops.in_batch_targets` mask every positive that the dataset has for a query.
    """
    _check_group_size(group_size)
    query = plait.Text(query_template, tok, max_length=query_max_length, escape=escape, **options)
    first, second = (passage_template, None) if _has(passage_template, "title") else ("{title}", passage_template)
    passage = plait.Text(
        first,
        query.tokenizer,
        pair=second,
        max_length=passage_max_length,
        slots={"title": plait.Slot(optional=True)},
        escape=escape,
        **options,
    )
    takes = [
        plait.Take("positives", 1, pick=pick, short="error", table="corpus"),
        plait.Take(
            "negatives", group_size - 1, pick=pick, short=short, optional=True, table="corpus", ranks=negative_ranks
        ),
    ]
    members = {"text": passage, "score": plait.Value("score", "float32", optional=True)}
    passages = plait.Group(takes, members, positives_of="query" if known_positives else None)
    return plait.Spec({"query": query, "passages": passages}, keep=keep, adapter=plait.adapters.retrieval())


def reranking(
    tok: TokenizerLike,
    *,
    group_size: int = 8,
    max_length: int | None = None,
    template: str | None = None,
    answers: Sequence[str] | None = None,
    pick: Literal["first", "rotate", "random"] = "random",
    short: Literal["keep", "repeat", "error"] = "keep",
    negative_ranks: Sequence[int | None] | None = None,
    keep: Sequence[str] = (),
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> plait.Spec:
    """Train a cross-encoder. A batch has the group `passages` with `text`, `score` and `score_mask`.

    It reads what `retrieval` reads. Each row holds the query and one passage, and the positive comes first. In
    inference a record may have `candidates` instead. A record over a loader's `max_tokens` is spread over batches.

    Args:
        group_size: The number of passages for each query, the positive included.
        max_length: The most tokens in a row. By default the tokenizer's limit.
        template: A row's text, over `{query}` and the passage's `{text}`. A title goes before the text, unless this
            has `{title}`. Without `{query}`, as by default for an encoder, the query and this text are a pair.
        answers: For a language model, its words for an irrelevant and a relevant passage, such as ["no", "yes"]. One
            of them then follows the text, and the group has `choices`.
        pick: Draw passages at "random" each epoch, "rotate" through them, or always take the "first" ones.
        short: With too few negatives, "keep" the group short, "repeat" them, or raise an "error".
        negative_ranks: Draw negatives only from this range of their list: (10, 50) passes over the first ten.
    """
    _check_group_size(group_size)
    tok = plait.Text("{text}", tok).tokenizer
    _, after = tok.special_ids
    is_causal = not after  # an encoder's tokenizer ends each text with a special token
    if not template and answers:
        template = _QUESTION
    elif not template:
        template = _SIDE_BY_SIDE if is_causal else "{text}"

    slots = {"title": plait.Slot(optional=True)}
    if not _has(template, "title"):
        if not _has(template, "text"):
            raise plait.SpecError(f"template needs the passage's {{text}}, which {template!r} lacks.")
        template = template.replace("{text}", "{title}{text}", 1)
        slots["title"] = plait.Slot(optional=True, suffix=" ")

    right = wrong = None
    if answers is not None:
        if not (is_causal and _has(template, "query")):
            raise plait.SpecError(
                "answers need a causal model's tokenizer, and a template with {query}. Leave them out."
            )
        wrong, right = ({"verdict": answer} for answer in _no_then_yes(answers))
        template += "{verdict}" if template[-1].isspace() else " {verdict}"
        slots["verdict"] = plait.Slot(choices=answers)

    first, second = (template, None) if _has(template, "query") else ("{query}", template)
    text = plait.Text(first, tok, pair=second, max_length=max_length, slots=slots, escape=escape, **options)
    takes = [
        plait.Take("positives", 1, pick=pick, short="error", table="corpus", constants=right),
        plait.Take(
            "negatives",
            group_size - 1,
            pick=pick,
            short=short,
            optional=True,
            table="corpus",
            ranks=negative_ranks,
            constants=wrong,
        ),
        plait.Take("candidates", 0, optional=True, table="corpus"),
    ]
    group = plait.Group(takes, {"text": text, "score": plait.Value("score", "float32", optional=True)}, spread=True)
    return plait.Spec({"passages": group}, keep=keep, adapter=plait.adapters.reranking())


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
) -> plait.Spec:
    """Train a model to prefer the better of several summaries, as BRIO does.

    A batch has `source`, and the group `candidates` with `text`, `score` and `score_mask`: the reference, and then the
    candidates from the best down.

    Args:
        max_candidates: The most candidates for each source, besides the reference.
        source_max_length: The most tokens in a source.
        candidate_max_length: The most tokens in a candidate.
        score: The dotted path of a candidate's score. With None, the candidates keep the file's order.
        sort_first: If False, take the first `max_candidates` in the file and then sort them, as BRIO does.
        source_template: The source's text, such as "summarize: {source}".
    """
    source = plait.Text(source_template, tok, max_length=source_max_length, escape=escape, **options)
    tok = source.tokenizer
    before, after = tok.special_ids
    # T5 and Pegasus put no special token before a text, and their decoders start from the pad id.
    start = f"{{#{tok.pad_id}}}" if after and not before else ""
    takes = [
        plait.Take("reference", 1, short="error"),
        plait.Take("candidates", max_candidates, sort=f"-{score}" if score else score, sort_first=sort_first),
    ]
    members = {
        "text": plait.Text(start + "{text}", tok, max_length=candidate_max_length, escape=escape, **options),
        "score": plait.Value(score or "score", "float32", optional=True),
    }
    fields = {"source": source, "candidates": plait.Group(takes, members)}
    return plait.Spec(fields, keep=keep, adapter=plait.adapters.ranking(score=score))


def _check_group_size(group_size: int) -> None:
    if not isinstance(group_size, int) or isinstance(group_size, bool) or group_size < 1:
        raise plait.SpecError(f"group_size must be a whole number of at least 1, not {group_size!r}.")


def _has(template: str, column: str) -> bool:
    """Tell whether the template shows the column. A doubled brace is only text."""
    return f"{{{column}}}" in template.replace("{{", "")


def _no_then_yes(answers: Sequence[str]) -> Sequence[str]:
    """Return the irrelevant passage's word first. Nobody who writes ["yes", "no"] means "no" for a relevant one."""
    if isinstance(answers, str) or len(answers) != 2 or not all(isinstance(answer, str) for answer in answers):
        raise plait.SpecError(f"answers are two words, such as ['no', 'yes'], not {answers!r}.")
    first, second = (answer.strip().rstrip(".!").lower() for answer in answers)
    return list(answers)[::-1] if first in _YES or second in _NO else answers
