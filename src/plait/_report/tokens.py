"""Turning ids into the text of each token, and tokens into runs of one kind."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from plait._core.ragged import Array
from plait._encoding.text.backend import backend_of
from plait._encoding.text.rendered import Kind
from plait._encoding.text.tokenizer import Tokenizer
from plait._report.contents import Run, RunKind

SELECTED, PADDING, IGNORED_LABEL = range(len(Kind), len(Kind) + 3)
"""The kinds of token that a report has besides those of `Kind`."""

_NAMES: Sequence[RunKind] = ("template", "content", "supervised", "placeholder", "selected", "padding", "ignored")
_WITHOUT_TEXT = (Kind.PLACEHOLDER, PADDING, IGNORED_LABEL)
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


def spell(tokenizer: Tokenizer | None, ids: list[int]) -> list[str]:
    """Return what each token adds to the decoded text. A character that spans several tokens goes to the last."""
    if tokenizer is None:
        return [f" {id}" if position else str(id) for position, id in enumerate(ids)]
    decode = backend_of(tokenizer).decode
    texts = []
    context = start = 0  # a token is decoded behind the one before, which decides whether it starts with a space
    for stop in range(1, len(ids) + 1):
        before, after = decode(ids[context:start]), decode(ids[context:stop])
        if after.endswith("\ufffd") and stop < len(ids) and stop - start < _LONGEST_CHARACTER:
            texts.append("")
        else:
            texts.append(after[len(before) :] if after.startswith(before) else decode(ids[start:stop]))
            context, start = start, stop
    return texts


def as_runs(texts: list[str], kinds: Array) -> list[Run]:
    """Join neighbouring tokens of the same kind."""
    runs = []
    start = 0
    for kind, same in groupby(kinds.tolist()):
        stop = start + len(list(same))
        runs.append(Run(_NAMES[kind], stop - start, [] if kind in _WITHOUT_TEXT else texts[start:stop]))
        start = stop
    return runs
