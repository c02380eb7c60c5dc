"""Stored ids as text, and what made each of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.text.backend import backend_of
from plait._encoding.text.rendered import Kind
from plait._encoding.text.tokenizer import Tokenizer
from plait._report.model import Run, RunKind

SELECTED = len(Kind)
_NAMES: Sequence[RunKind] = ("template", "content", "supervised", "placeholder", "selected")  # by Kind
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def stream_runs(node: StreamNode, arrays: Arrays, stored: int, selected: Mapping[int, str]) -> list[Run]:
    """One stored row, with its cuts put back where they were. `selected` has a text to add to the token at a place."""
    places = np.arange(*arrays[node.names.offsets][stored : stored + 2])
    ids = arrays[node.names.ids].take(places)
    texts = spell(node.tokenizer, ids.tolist())
    kinds = node.token_kinds(arrays, places, texts)
    if is_label := node.label_finder(arrays):
        labels = is_label(places)
        labels[: node.shift] = False
        kinds[labels] = Kind.SUPERVISED
    for place, added in selected.items():
        kinds[place], texts[place] = SELECTED, texts[place] + added

    runs, done = [], 0
    for place, count, *preview in node.cuts(arrays, np.array([stored])).values.tolist():
        before = ids[max(place - 1, 0) : place].tolist()  # a word's first token has its space only after another
        lost = spell(node.tokenizer, before + [id for id in preview if id >= 0])[len(before) :]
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
