"""Leave out text that a cut would delete anyway. It goes from gap to gap, so no other token changes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from plait._encoding.text.gaps import Gaps
from plait._encoding.text.rendered import Place, RenderedText, Span


@dataclass(slots=True)
class Omission:
    """The characters from `start` to `stop` of a whole segment, which had their place `at` one of the shortened.

    `tokens` is their number of tokens, or enough of it to tell which of two slots is longer.
    """

    start: int
    stop: int
    at: int = 0
    tokens: int = 0


def shorten(whole: RenderedText, kept: Mapping[int, int], gaps: Gaps) -> tuple[RenderedText, dict[int, Omission]]:
    """Keep about so many characters of the spans with these numbers, at the end or ends that their cuts keep."""
    omissions = {}
    for number, characters in kept.items():
        span = whole.spans[number]
        if place := _needless(whole.segments[span.segment], span, characters, gaps):
            omissions[number] = Omission(*place)
    shorter = whole
    for number in sorted(omissions, key=lambda number: -omissions[number].start):
        shorter = _without(shorter, whole.spans[number].segment, omissions[number].start, omissions[number].stop)
    for number, omission in omissions.items():
        omission.at = shorter.spans[number].start + omission.start - whole.spans[number].start
    return shorter, omissions


def _needless(text: str, span: Span, characters: int, gaps: Gaps) -> Place | None:
    if span.end - span.start <= characters:
        return None
    head = {"end": characters, "middle": characters // 2}.get(span.slot.cut or "", 1)
    start = gaps.first(text, span.start + head, span.end)
    if start is None:
        return None
    reaches_the_end = span.slot.cut == "end" and span.end == len(text)
    stop = span.end if reaches_the_end else gaps.last(text, start, span.end - (characters - head))
    return (start, stop) if stop and stop > start else None


def _without(rendered: RenderedText, segment: int, start: int, stop: int) -> RenderedText:
    def moved(place: int) -> int:
        return place - (stop - start) if place >= stop else place

    segments = list(rendered.segments)
    segments[segment] = segments[segment][:start] + segments[segment][stop:]
    spans = [
        span._replace(start=moved(span.start), end=moved(span.end)) if span.segment == segment else span
        for span in rendered.spans
    ]
    end = moved(rendered.stop) if rendered.stop is not None and segment == len(segments) - 1 else rendered.stop
    places = (rendered.turns, rendered.ending, *rendered.exchanges)
    turns, ending, *exchanges = ([(moved(a), moved(b)) for a, b in each] for each in places)
    return replace(rendered, segments=segments, spans=spans, stop=end, turns=turns, exchanges=exchanges, ending=ending)
