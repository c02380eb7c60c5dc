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
    """The entity `text[start:end]`. For a list of words, joined by spaces into `text`, `words` are its indices."""

    start: int
    end: int
    label: str
    words: range


def best_span(start_scores: Any, end_scores: Any, offsets: Any, *, max_length: int = 30) -> BestSpan:
    """Return the span of at most `max_length` tokens with the highest sum of scores, in any of a record's windows.

        for record, (starts, ends, offsets) in zip(records, plait.collect(loader, scores_and_offsets)):
            span = ops.best_span(starts, ends, offsets)

    The scores are [windows, width] and the `offsets` [windows, width, 2], as `collect` gives them for a record.
    """
    require_count("max_length", max_length)
    offsets = _checked_offsets(offsets)
    starts, ends = (widened(_by_token(offsets, scores, "The scores")) for scores in (start_scores, end_scores))
    null_score = float((starts[:, 0] + ends[:, 0]).min())
    is_text = offsets[..., 1] > offsets[..., 0]
    starts, ends = (scores.masked_fill(~is_text, -torch.inf) for scores in (starts, ends))
    reach = min(max_length, starts.shape[1])
    following = torch.nn.functional.pad(ends, (0, reach - 1), value=-torch.inf).unfold(1, reach, 1)
    sums = starts[..., None] + following
    start_index, length = divmod(int(sums.argmax()), reach)
    row, first = divmod(start_index, starts.shape[1])
    if not is_text.any():
        return BestSpan(0, 0, -torch.inf, null_score)
    return BestSpan(int(offsets[row, first, 0]), int(offsets[row, first + length, 1]), float(sums.max()), null_score)


def word_tags(tags: Any, offsets: Any, word_ids: Any) -> Tensor:
    """Return each word's tag, from one record's token tags [windows, width] or scores [windows, width, classes].

    A word has its first token's tag, from the window in which that token is farthest from an edge and is not -100.
    A word that was cut away has -100, or no entry if no later word is left.
    """
    return _words(tags, offsets, word_ids)[0]


def entities(tags: Any, offsets: Any, word_ids: Any, classes: Sequence[str] | Mapping[int, str]) -> list[Entity]:
    """Return a record's entities, from what `word_tags` takes and the tags' names, such as `model.config.id2label`.

    Names may follow BIO, BIOES, BMES or BILOU, in either case and with the mark first or last. An "I-" that continues
    nothing starts an entity, as in CoNLL's own scoring, and neighbours with the same bare name are one. "O" is none.
    """
    names = [str(classes[number]) for number in range(len(classes))]
    if names and all(name == f"LABEL_{number}" for number, name in enumerate(names)):
        raise Error("The classes are transformers' stand-ins, such as 'LABEL_0'. Pass the names of the spec's tags.")
    marked = _marks_and_labels(names)
    found: list[Entity] = []
    is_open = False
    words = zip(*(each.tolist() for each in _words(tags, offsets, word_ids)), strict=True)
    for word, (tag, start, end) in enumerate(words):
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
    """Split each name into its mark and its label: "B-PER" gives ("B", "PER").

    All the names together decide the scheme, so that a bare "e-mail" is not taken for the end of a "mail".
    """

    def read(pattern: re.Pattern[str]) -> list[tuple[str, str]]:
        matches = zip(map(pattern.fullmatch, names), names, strict=True)
        return [(match["mark"].upper(), match["label"]) if match else ("", name) for match, name in matches]

    readings = [read(pattern) for pattern in (_MARK_FIRST, _ANY_MARK_FIRST, _MARK_LAST)]
    return next((each for each in readings if any(mark in ("B", "I") for mark, _ in each)), readings[0])


def _words(tags: Any, offsets: Any, word_ids: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return each word's tag, the index of its first character, and the index after its last."""
    offsets = _checked_offsets(offsets)
    tags = torch.as_tensor(tags)
    tags = _by_token(offsets, tags.argmax(-1) if tags.is_floating_point() else tags, "tags")
    word_ids = _by_token(offsets, word_ids, "word_ids")
    is_word = word_ids >= 0
    count = int(word_ids.max()) + 1 if is_word.any() else 0
    words = word_ids[is_word]
    starts, ends = offsets[is_word].unbind(-1)

    def by_word(values: Tensor, reduction: str, among: Tensor | slice = slice(None)) -> Tensor:
        return values.new_zeros(count).scatter_reduce(0, words[among], values[among], reduction, include_self=False)

    position = is_word.cumsum(1) - 1
    follows_own_word = torch.nn.functional.pad(word_ids[:, 1:] == word_ids[:, :-1], (1, 0))
    # A window may open within a word, whose first token there starts later than the word does.
    is_first = ~follows_own_word[is_word] & (starts == by_word(starts, "amin")[words])
    margins = torch.minimum(position, is_word.sum(1, keepdim=True) - position)[is_word]
    margins = margins.masked_fill(tags[is_word] == IGNORED, -1)  # labels tag a word in one of its windows only
    order = torch.arange(len(words), device=words.device)
    merits = margins * len(words) - order  # the earlier window wins a tie
    best = is_first & (merits == by_word(merits, "amax", is_first)[words])
    chosen = torch.full((count,), IGNORED, device=words.device).index_put((words[best],), tags[is_word][best].long())
    has_text = ends > starts
    return chosen, by_word(starts, "amin", has_text), by_word(ends, "amax", has_text)


def _checked_offsets(offsets: Any) -> Tensor:
    offsets = torch.as_tensor(offsets)
    if offsets.ndim not in (2, 3) or offsets.shape[-1] != 2:
        raise Error(f"offsets must be a record's, of shape [windows, width, 2], not {list(offsets.shape)}.")
    return offsets[None] if offsets.ndim == 2 else offsets


def _by_token(offsets: Tensor, values: Any, name: str) -> Tensor:
    """Return the values as a tensor [windows, width], or refuse them if they do not fit the offsets."""
    values = torch.as_tensor(values, device=offsets.device).detach()
    values = values[None] if values.ndim == 1 else values
    if values.shape != offsets.shape[:2]:
        raise Error(f"{name} must have the offsets' shape, {list(offsets.shape[:2])}, not {list(values.shape)}.")
    return values
