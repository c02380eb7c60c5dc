"""Stored ids as text, and what made each of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise

import numpy as np

from plait._core.columns import Columns
from plait._core.hashing import row_keys
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged, offsets_of
from plait._fields.node import get_ragged
from plait._fields.rendered import RenderedNode
from plait._fields.stream import StreamNode
from plait._fields.text import TextNode
from plait._fields.tokens import TokensNode
from plait._report.model import Run, RunKind
from plait._text.backend import backend_of
from plait._text.draft import Kind
from plait._text.encoding import Rules, encode_drafts
from plait._text.tokenizer import Tokenizer

SELECTED = len(Kind)
_NAMES: Sequence[RunKind] = ("template", "content", "supervised", "placeholder", "selected")  # by Kind
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def label_finder(node: StreamNode, columns: Columns) -> Callable[[Array], Array] | None:
    """A function that says which of some places in the store are labels. None for a stream that has no labels."""
    if isinstance(node, TokensNode):
        labels = [number for number, key in enumerate(node.aligned) if key in ("labels", "shift_labels")]
        return (lambda places: columns[f"{node.path}.aligned{labels[0]}"].take(places) != IGNORED) if labels else None
    if not isinstance(node, RenderedNode) or not node.labels:
        return None
    if not node.has_kinds:
        return lambda places: np.ones(len(places), np.bool_)
    is_label = np.array([kind != Kind.PLACEHOLDER if node.supervise_all else kind == Kind.SUPERVISED for kind in Kind])
    return lambda places: is_label[columns[f"{node.path}.kinds"].take(places)]


def blank_keys(node: TextNode) -> Array:
    """The keys of rows that are all template: with both segments, and with the last alone."""
    template, values = node.template, dict.fromkeys(node.slots, "")
    drafts = [template.render(values, first=first) for first in range(len(template.segments))]
    lines, _ = encode_drafts(drafts, Rules(node.tokenizer))
    return row_keys(Ragged.from_lists(line.edited_ids().tolist() for line in lines))


def stream_runs(node: StreamNode, columns: Columns, stored: int, selected: Array) -> list[Run]:
    """One stored row, with its cuts put back where they were."""
    start, stop = columns[f"{node.path}.ids.offsets"][stored : stored + 2]
    ids, places = columns[f"{node.path}.ids"][start:stop], np.arange(start, stop)
    tokenizer = node.tokenizer if isinstance(node, RenderedNode) else None
    texts = spell(tokenizer, ids.tolist())
    kinds = plain_kinds(tokenizer, ids)
    if isinstance(node, RenderedNode) and node.has_kinds:
        kinds = columns[f"{node.path}.kinds"].take(places)
        kinds[kinds == Kind.SUPERVISED] = Kind.CONTENT
    elif isinstance(node, TextNode):
        kinds[_from_template(node, texts)] = Kind.TEMPLATE
    if is_label := label_finder(node, columns):
        labels = is_label(places)
        labels[: node.shift] = False
        kinds[labels] = Kind.SUPERVISED
    kinds[selected] = SELECTED

    runs, done = [], 0
    for place, count, *preview in get_ragged(columns, f"{node.path}.cuts")[stored].tolist():
        before = ids[max(place - 1, 0) : place].tolist()  # a word's first token has its space only after another
        lost = spell(tokenizer, before + [id for id in preview if id >= 0])[len(before) :]
        runs += [*as_runs(texts[done:place], kinds[done:place]), Run("cut", count, lost)]
        done = place
    return runs + as_runs(texts[done:], kinds[done:])


def as_runs(texts: list[str], kinds: Array) -> list[Run]:
    runs, start = [], 0
    for kind, same in groupby(kinds.tolist()):
        stop = start + len(list(same))
        runs.append(Run(_NAMES[kind], stop - start, [] if kind == Kind.PLACEHOLDER else texts[start:stop]))
        start = stop
    return runs


def plain_kinds(tokenizer: Tokenizer | None, ids: Array) -> Array:
    """Only templates emit control tokens."""
    controls = list(tokenizer.traits.controls.values()) if tokenizer else []
    return np.where(np.isin(ids, controls), Kind.TEMPLATE, Kind.CONTENT)


def spell(tokenizer: Tokenizer | None, ids: list[int]) -> list[str]:
    """What each token adds to the decoded text. A character that spans several tokens goes to the last of them."""
    if tokenizer is None:
        return [f"{' ' * bool(place)}{id}" for place, id in enumerate(ids)]
    decode, texts = backend_of(tokenizer).decode, []
    context = start = 0
    for stop in range(1, len(ids) + 1):
        before, after = decode(ids[context:start]), decode(ids[context:stop])
        if after.endswith("\ufffd") and stop < len(ids) and stop - start < _LONGEST_CHARACTER:
            texts.append("")
        else:
            texts.append(after[len(before) :] if after.startswith(before) else decode(ids[start:stop]))
            context, start = start, stop
    return texts


def _from_template(node: TextNode, texts: list[str]) -> Array:
    """Which tokens spell a template's own words. Only a stream with an answer stores that."""
    words = [_squashed(text) for text in texts]
    whole, bounds = "".join(words), offsets_of([len(word) for word in words]).tolist()
    pieces = [piece for segment in node.template.segments for piece in segment]
    literal, cursor = np.zeros(len(whole), np.bool_), 0
    for number, piece in enumerate(pieces, 1):
        if isinstance(piece, str) and (sought := _squashed(piece)):
            found = whole.rfind(sought, cursor) if number == len(pieces) else whole.find(sought, cursor)
            if found >= 0:
                cursor = found + len(sought)
                literal[found:cursor] = True
    return np.array([start < stop and literal[start:stop].all() for start, stop in pairwise(bounds)], np.bool_)


def _squashed(text: str) -> str:
    return "".join(text.lower().split())
