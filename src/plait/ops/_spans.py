"""From a model's scores for one record's rows back to that record's text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait._core.arguments import require_count
from plait._core.errors import Error
from plait._core.padding import IGNORED
from plait.ops._streams import widened

_MARK_FIRST = re.compile(r"(?P<mark>[BIMELSU](?=[-_])|[BI]$)[-_]?(?P<label>.*)", re.DOTALL)
_ANY_MARK_FIRST = re.compile(_MARK_FIRST.pattern, re.DOTALL | re.IGNORECASE)
_MARK_LAST = re.compile(r"(?P<label>.*)[-_](?P<mark>[BIMELSU])", re.DOTALL | re.IGNORECASE)
_OPENING, _CLOSING = ("B", "S", "U"), ("E", "L", "S", "U")


class BestSpan(NamedTuple):
    """The answer is `text[start:end]`. `null_score` is that of no answer: the lowest at any window's first token."""

    start: int
    end: int
    score: float
    null_score: float


class Entity(NamedTuple):
    """It is `text[start:end]`. In a list of words, whose text has a space between each two, it is those of `words`."""

    start: int
    end: int
    label: str
    words: range


def best_span(start_scores: Any, end_scores: Any, offsets: Any, *, max_length: int = 30) -> BestSpan:
    """The span with the highest sum of scores, in any of one record's windows, of at most `max_length` tokens.

        for record, (starts, ends, offsets) in zip(records, plait.collect(loader, scores_and_offsets)):
            span = ops.best_span(starts, ends, offsets)

    The scores are [windows, width] and the `offsets` [windows, width, 2], as `collect` gives them for a record.
    """
    require_count("max_length", max_length)
    offsets = _offsets(offsets)
    starts, ends = (widened(_like(offsets, scores, "The scores")) for scores in (start_scores, end_scores))
    null_score = float((starts[:, 0] + ends[:, 0]).min())
    is_text = offsets[..., 1] > offsets[..., 0]
    starts, ends = (scores.masked_fill(~is_text, -torch.inf) for scores in (starts, ends))
    reach = min(max_length, starts.shape[1])
    following = torch.nn.functional.pad(ends, (0, reach - 1), value=-torch.inf).unfold(1, reach, 1)
    sums = starts[..., None] + following
    cell, length = divmod(int(sums.argmax()), reach)
    row, first = divmod(cell, starts.shape[1])
    if not is_text.any():
        return BestSpan(0, 0, -torch.inf, null_score)
    return BestSpan(int(offsets[row, first, 0]), int(offsets[row, first + length, 1]), float(sums.max()), null_score)


def word_tags(tags: Any, offsets: Any, word_ids: Any) -> Tensor:
    """Each word's tag, from those of one record's tokens [windows, width], or their scores [windows, width, classes].

    A word has its first token's tag, from the window in which that token is farthest from an edge and is not -100.
    A word that was cut away has -100, or no entry if no later word is left.
    """
    return _words(tags, offsets, word_ids)[0]


def entities(tags: Any, offsets: Any, word_ids: Any, classes: Sequence[str] | Mapping[int, str]) -> list[Entity]:
    """The entities in one record, from what `word_tags` takes and the tags' names, such as `model.config.id2label`.

    Names may follow BIO, BIOES, BMES or BILOU, in either case and with the mark first or last. An "I-" that continues
    nothing starts an entity, as in CoNLL's own scoring, and neighbours with the same bare name are one. "O" is none.
    """
    names = [str(classes[number]) for number in range(len(classes))]
    if names and all(name == f"LABEL_{number}" for number, name in enumerate(names)):
        raise Error("The classes are transformers' stand-ins, such as 'LABEL_0'. Pass the names of the spec's tags.")
    marked = _marks_and_labels(names)
    found: list[Entity] = []
    is_open = False
    for word, (tag, start, end) in enumerate(
        zip(*(each.tolist() for each in _words(tags, offsets, word_ids)), strict=True)
    ):
        if tag >= len(classes):
            raise Error(f"A tag is {tag}, but there are only {len(classes)} classes. Pass the model's own.")
        if tag >= 0 and start >= end:  # white space that the tokenizer takes for a word
            continue
        if tag < 0 or names[tag] in ("O", "o"):
            is_open = False
            continue
        mark, label = marked[tag]
        if is_open and mark not in _OPENING and found[-1].label == label:
            found[-1] = found[-1]._replace(end=end, words=range(found[-1].words.start, word + 1))
        else:
            found.append(Entity(start, end, label, range(word, word + 1)))
        is_open = mark not in _CLOSING
    return found


def _marks_and_labels(names: Sequence[str]) -> list[tuple[str, str]]:
    """The set of names decides how they are marked, so that a bare "e-mail" is not taken for the end of a "mail"."""

    def read(pattern: re.Pattern[str]) -> list[tuple[str, str]]:
        matches = zip(map(pattern.fullmatch, names), names, strict=True)
        return [(match["mark"].upper(), match["label"]) if match else ("", name) for match, name in matches]

    readings = [read(pattern) for pattern in (_MARK_FIRST, _ANY_MARK_FIRST, _MARK_LAST)]
    return next((each for each in readings if any(mark in ("B", "I") for mark, _ in each)), readings[0])


def _words(tags: Any, offsets: Any, word_ids: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Each word's tag, its first character, and the one after its last."""
    offsets, tags = _offsets(offsets), torch.as_tensor(tags)
    tags = _like(offsets, tags.argmax(-1) if tags.is_floating_point() else tags, "tags")
    word_ids = _like(offsets, word_ids, "word_ids")
    is_word = word_ids >= 0
    count = int(word_ids.max()) + 1 if is_word.any() else 0
    words, (starts, ends) = word_ids[is_word], offsets[is_word].unbind(-1)

    def by_word(values: Tensor, reduction: str, among: Tensor | slice = slice(None)) -> Tensor:
        return values.new_zeros(count).scatter_reduce(0, words[among], values[among], reduction, include_self=False)

    place = is_word.cumsum(1) - 1
    follows_own_word = torch.nn.functional.pad(word_ids[:, 1:] == word_ids[:, :-1], (1, 0))
    # A window may open within a word, whose first token there starts later than the word does.
    is_first = ~follows_own_word[is_word] & (starts == by_word(starts, "amin")[words])
    margins = torch.minimum(place, is_word.sum(1, keepdim=True) - place)[is_word]
    margins = margins.masked_fill(tags[is_word] == IGNORED, -1)  # labels tag a word in one of its windows only
    order = torch.arange(len(words), device=words.device)
    ranks = margins * len(words) - order  # the earlier window wins a tie
    best = is_first & (ranks == by_word(ranks, "amax", is_first)[words])
    chosen = torch.full((count,), IGNORED, device=words.device).index_put((words[best],), tags[is_word][best].long())
    has_text = ends > starts
    return chosen, by_word(starts, "amin", has_text), by_word(ends, "amax", has_text)


def _offsets(offsets: Any) -> Tensor:
    offsets = torch.as_tensor(offsets)
    if offsets.ndim not in (2, 3) or offsets.shape[-1] != 2:
        raise Error(f"offsets must be a record's, of shape [windows, width, 2], not {list(offsets.shape)}.")
    return offsets[None] if offsets.ndim == 2 else offsets


def _like(offsets: Tensor, values: Any, name: str) -> Tensor:
    values = torch.as_tensor(values, device=offsets.device).detach()
    values = values[None] if values.ndim == 1 else values
    if values.shape != offsets.shape[:2]:
        raise Error(f"{name} must have the offsets' shape, {list(offsets.shape[:2])}, not {list(values.shape)}.")
    return values
