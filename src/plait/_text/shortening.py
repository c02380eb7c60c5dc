"""Leave out text that a cut would delete anyway, where that provably changes no other token.

A pre-tokenizer splits a text into words, and the model encodes each alone. So if it always splits before a space
between two letters, whole words can go from between two such spaces, and the tokens on both sides stay the same.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from plait._text.backend import Backend
from plait._text.rendered import RenderedText
from plait._text.tokenizer import steps_of

_GAP = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")
_LAST_GAP = re.compile(r"(?s:.*)(?<=[^\W\d_])( )(?=[^\W\d_])")
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "Strip"}
_SPLIT_AT_SPACES = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
# The word patterns of Llama 3 and Qwen 2, in which no match runs from a letter into a space.
_WORD_PATTERNS = {
    rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in ("", "{1,3}")
}


class Omission(NamedTuple):
    """`characters` were left out of the span numbered `span`, at the character `at` of its segment."""

    span: int
    at: int
    characters: int


@lru_cache(maxsize=16)
def splits_into_words(backend: Backend) -> bool:
    parts = backend.parts
    if parts["model"]["dropout"] or any(" " in token["content"].strip() for token in parts["added_tokens"]):
        return False
    for step in steps_of(parts["normalizer"], "normalizers"):
        squeezes_spaces = step["type"] == "Replace" and step["pattern"] == {"Regex": " {2,}"}
        if step["type"] not in _LOCAL_NORMALIZERS | {"StripAccents"} and not squeezes_spaces:
            return False
    steps = [step for step in steps_of(parts["pre_tokenizer"], "pretokenizers") if step["type"] != "Digits"]
    first: dict[str, Any] = steps[0] if steps else {"type": None}
    if first["type"] == "Split":
        return first["pattern"].get("Regex") in _WORD_PATTERNS and first["behavior"] == "Isolated"
    if first["type"] in ("ByteLevel", "Metaspace"):
        return bool(first.get("use_regex") or first.get("split"))
    return first["type"] in _SPLIT_AT_SPACES


def shorten(rendered: RenderedText, characters: int) -> tuple[RenderedText, Omission] | None:
    """Keep about `characters` of the longest slot, at the end or ends that its cut keeps."""
    if not rendered.spans:
        return None
    number, span = max(enumerate(rendered.spans), key=lambda item: item[1].end - item[1].start)
    if span.slot.cut == "never" or span.end - span.start <= characters:
        return None
    text = rendered.segments[span.segment]
    head = {"end": characters, "middle": characters // 2}.get(span.slot.cut or "", 0)
    first = _GAP.search(text, span.start + head, span.end)
    if first is None:
        return None
    if span.slot.cut == "end" and span.end == len(text):
        stop = span.end
    elif last := _LAST_GAP.match(text, first.start(), span.end - (characters - head)):
        stop = last.start(1)
    else:
        return None
    start, gone = first.start(), stop - first.start()
    if not gone:
        return None

    def moved(place: int) -> int:
        return place - gone if place >= stop else place

    segments = list(rendered.segments)
    segments[span.segment] = text[:start] + text[stop:]
    spans = [
        other._replace(start=moved(other.start), end=moved(other.end)) if other.segment == span.segment else other
        for other in rendered.spans
    ]
    end = moved(rendered.stop) if rendered.stop is not None and span.segment == len(segments) - 1 else rendered.stop
    places = (rendered.turns, rendered.ending, *rendered.exchanges)
    turns, ending, *exchanges = ([(moved(a), moved(b)) for a, b in each] for each in places)
    shorter = replace(
        rendered, segments=segments, spans=spans, stop=end, turns=turns, exchanges=exchanges, ending=ending
    )
    return shorter, Omission(number, start, gone)
