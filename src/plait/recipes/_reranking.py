"""A query and each of its passages in one text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Unpack

from plait._core.arguments import require_count, suggests_options
from plait._core.errors import SpecError, show
from plait._encoding.fields import Group, Take, Text, Value
from plait._encoding.spec import Spec
from plait._encoding.text.slot import Escape, Slot
from plait._encoding.text.template import column_names
from plait._encoding.text.tokenizer import Tokenizer, TokenizerLike
from plait._input.adapters import Adapter
from plait.recipes._options import LayoutOptions, before_answer, is_causal

_SIDE_BY_SIDE = "Query: {query}\nPassage: {text}"
_QUESTION = _SIDE_BY_SIDE + "\nDoes the passage answer the query?\nAnswer:"
_AGREEING = ("yes", "y", "true", "1", "relevant", "related", "correct", "good", "positive")
_DENYING = ("no", "n", "false", "0", "irrelevant", "unrelated", "incorrect", "bad", "negative")


@suggests_options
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
) -> Spec:
    """The group `passages` with `text`, `score` and `score_mask`, from what `retrieval` reads. The positive is first.

    In inference a record may have `candidates` instead, and one over a loader's `max_tokens` is spread over batches.

    Args:
        template: Over `{query}` and the passage's `{text}`, before which its title goes unless `{title}` is placed.
            Without `{query}` it is the second segment of a pair whose first is the query, as it is by default.
        answers: For a language model, its words for an irrelevant and a relevant passage, such as ["no", "yes"]. The
            text is then a prompt that one of them follows, and the group has `choices`.
    """
    require_count("group_size", group_size)
    tok = Tokenizer.of(tok)
    template = template or (_QUESTION if answers else _SIDE_BY_SIDE if is_causal(tok) else "{text}")
    slots = {"title": Slot(optional=True, suffix="" if "title" in column_names(template) else " ")}
    if slots["title"].suffix:
        if "text" not in column_names(template):
            raise SpecError(f"template needs the passage's {{text}}, which {show(template)} lacks.")
        template = template.replace("{text}", "{title}{text}", 1)
    has_query, right, wrong = "query" in column_names(template), None, None
    if answers is not None:
        if not (has_query and is_causal(tok)):
            raise SpecError("answers need a causal model's tokenizer, and a template with {query}. Leave them out.")
        wrong, right = ({"verdict": answer} for answer in _denial_first(answers))
        template, slots["verdict"] = before_answer(template) + "{verdict}", Slot(choices=answers)
    first, second = (template, None) if has_query else ("{query}", template)
    text = Text(first, tok, pair=second, max_length=max_length, slots=slots, escape=escape, **options)
    takes = [
        Take("positives", 1, pick=pick, short="error", table="corpus", constants=right),
        Take(
            "negatives",
            group_size - 1,
            pick=pick,
            short=short,
            optional=True,
            table="corpus",
            ranks=negative_ranks,
            constants=wrong,
        ),
        Take("candidates", 0, optional=True, table="corpus"),
    ]
    group = Group(takes, {"text": text, "score": Value("score", "float32", optional=True)}, spread=True)
    return Spec({"passages": group}, keep=keep, adapter=Adapter("reranking"))


def _denial_first(answers: Sequence[str]) -> Sequence[str]:
    """Nobody who writes ["yes", "no"] means "no" for a relevant passage."""
    if isinstance(answers, str) or len(answers) != 2 or not all(isinstance(answer, str) for answer in answers):
        raise SpecError(f"answers are two words, such as ['no', 'yes'], not {show(answers)}.")
    first, second = (answer.strip().rstrip(".!").lower() for answer in answers)
    return list(answers)[::-1] if first in _AGREEING or second in _DENYING else answers
