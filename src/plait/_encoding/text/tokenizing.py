"""Tokenizes as cheaply as each text allows: `RenderedText`s go in, and the ids of their segments come out.

Most texts need one pass, for ids alone. Offsets are found only where a label or a cut needs them, and a text is escaped
only if it gave more control tokens than its template has. A very long span is shortened first, by characters that the
cut would delete anyway. Those reach from one split point to another, so no other token changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from plait._core.errors import Fault
from plait._core.ragged import Array
from plait._encoding.text.backend import SENTINEL, Backend
from plait._encoding.text.escaping import count_intended_controls, inescapable_fault, with_aliases
from plait._encoding.text.offsets import Offsets
from plait._encoding.text.rendered import CharRange, RenderedText, Span
from plait._encoding.text.split_points import SplitPoints

_CHARACTERS_PER_TOKEN = 6  # a little over English's, so that a shortened text seldom needs a second try


@dataclass(slots=True)
class Omission:
    """Characters of a long span that are never tokenized.

    Attributes:
        start, stop: The characters, in the original segment.
        position: Where they are missing from the shortened segment.
        tokens: Their number of tokens, counted only as far as is needed to tell which of two spans is longer.
    """

    start: int
    stop: int
    position: int = 0
    tokens: int = 0


@dataclass(slots=True)
class Tokenized:
    """A text and its tokens, without the special tokens.

    Attributes:
        original: The text as it was rendered.
        rendered: The text as it was tokenized, which is the original less the omissions.
        characters_to_keep, omissions: For each very long span, by its index, how much stays and what is left out.
        is_escaped: Whether a column names a control token that had to be kept ordinary text.
        ids, offsets: One entry for each segment. There are no offsets unless the text `needs_offsets`.
    """

    original: RenderedText
    rendered: RenderedText
    needs_offsets: bool
    characters_to_keep: dict[int, int] = field(default_factory=dict)
    omissions: dict[int, Omission] = field(default_factory=dict)
    is_escaped: bool = False
    ids: Sequence[Array] = ()
    offsets: Sequence[Offsets] = ()
    fault: Fault | None = None

    def touching(self, segment: int, start: int, end: int) -> tuple[int, int]:
        """Return the range of the segment's tokens that hold any of these characters."""
        if not self.offsets:
            return 0, len(self.ids[segment])
        first = self.offsets[segment].first_ending_after(start)
        stop = self.offsets[segment].first_starting_from(end) if end > start else first
        return first, stop

    def within(self, span: Span) -> tuple[int, int]:
        """Return the range of the segment's tokens that hold nothing but the span's text, or the space before it."""
        if not self.offsets:
            return 0, len(self.ids[span.segment])
        offsets = self.offsets[span.segment]
        follows_space = self.rendered.segments[span.segment].endswith(" ", 0, span.start)
        earliest = span.start - 1 if follows_space else span.start
        first = max(offsets.first_starting_from(earliest), offsets.first_ending_after(span.start))
        return first, max(first, offsets.first_ending_after(span.end))


def tokenize(
    rendered_texts: Sequence[RenderedText],
    backend: Backend,
    *,
    limit: int | None,
    offsets: bool,
    tokenize_all: bool,
    fast: bool,
    words: bool = False,
) -> list[Tokenized]:
    """Tokenize the texts, in as many passes as each one needs.

    Args:
        offsets: Find the tokens of the spans in every text, and not only in a text that is over `limit`.
        tokenize_all: Shorten no text. With `offsets`, also find those of a text that is only columns.
        words: Find each token's word, along with the offsets.
    """
    texts = [Tokenized(each, each, offsets and (tokenize_all or not each.is_only_columns)) for each in rendered_texts]
    if fast and any(text.needs_offsets and (words or not _needs_only_edges(text.rendered)) for text in texts):
        backend.warn_if_not_fast(words=words)
    if limit is not None:
        for text in texts:
            if sum(map(len, text.rendered.segments)) > 4 * limit:  # likely to be cut
                text.needs_offsets |= not text.rendered.is_only_columns
                if not tokenize_all:
                    text.characters_to_keep = _long_spans(text.original, _CHARACTERS_PER_TOKEN * limit + 16)
                    _shorten(text, backend)
    pending = texts
    while pending:
        ids_only = [text for text in pending if not text.needs_offsets]
        with_offsets = [text for text in pending if text.needs_offsets and not text.is_escaped]
        escaped = [text for text in pending if text.is_escaped]
        pending = []
        for batch in filter(None, (ids_only, with_offsets, escaped)):
            for text, controls in zip(batch, _encode(batch, backend, fast, words), strict=True):
                if not _finish(text, controls, backend, limit):
                    pending.append(text)
    return texts


def _encode(texts: list[Tokenized], backend: Backend, fast: bool, words: bool) -> list[int]:
    """Give ids to texts that all need the same treatment, and return each text's number of control tokens."""
    if texts[0].is_escaped:
        segments = [segment for text in texts for segment in with_aliases(text.rendered, backend)]
    else:
        segments = [segment for text in texts for segment in text.rendered.segments]
    if texts[0].needs_offsets and fast and not (words or texts[0].is_escaped):
        edges_only = all(_needs_only_edges(text.rendered) for text in texts)
        ids, offsets = backend.encode_fast_with_offsets(segments, edges_only=edges_only)
    elif texts[0].needs_offsets:
        ids, offsets = backend.encode_with_offsets(segments, escaping=texts[0].is_escaped, words=words)
    else:
        ids, offsets = backend.encode(segments, fast=fast), []
    values, bounds = ids.values, ids.offsets.tolist()
    controls_by_segment = backend.count_controls(ids).tolist()
    controls, start = [], 0
    for text in texts:
        stop = start + len(text.rendered.segments)
        text.ids = [values[bounds[segment] : bounds[segment + 1]] for segment in range(start, stop)]
        text.offsets = offsets[start:stop]
        controls.append(sum(controls_by_segment[start:stop]))
        start = stop
    return controls


def _needs_only_edges(rendered: RenderedText) -> bool:
    """Return whether each segment is one column's text, which is no answer, and at most an end token."""
    if len(rendered.spans) != len(rendered.segments) or rendered.turns or rendered.prompt_end is not None:
        return False
    return all(
        span.start == 0 and rendered.segments[span.segment][span.end :] in ("", SENTINEL) and not span.slot.supervise
        for span in rendered.spans
    )


def _finish(text: Tokenized, controls: int, backend: Backend, limit: int | None) -> bool:
    """Return True if the text is done or has a fault. Otherwise set it up for another pass."""
    if controls and controls > count_intended_controls(text.rendered, backend):
        if text.is_escaped:
            text.fault = inescapable_fault(text.rendered)
            return True
        text.is_escaped = text.needs_offsets = True
        return False
    if controls and _count_sentinels(text, backend) != len(text.rendered.inserts):
        text.fault = Fault("bad text", None, "its text holds the noncharacter U+FDD0", "Remove it")
        return True
    if limit is None:
        return True
    if too_short := [index for index in text.omissions if not _kept_enough(text, index, limit)]:
        for index in too_short:
            text.characters_to_keep[index] *= 3
        _shorten(text, backend)
        return False
    if not text.needs_offsets and _may_exceed(text, limit) and not text.rendered.is_only_columns:
        text.needs_offsets = True
        return False
    if text.omissions:
        _count_omitted_tokens(text, backend, limit)
    return True


def _count_sentinels(text: Tokenized, backend: Backend) -> int:
    return sum(int(np.count_nonzero(ids == backend.sentinel_id)) for ids in text.ids)


def _may_exceed(text: Tokenized, limit: int) -> bool:
    rendered = text.rendered
    return (
        rendered.special_tokens.size + sum(map(len, text.ids)) > limit or max(map(len, rendered.inserts), default=0) > 1
    )


def _long_spans(rendered: RenderedText, characters: int) -> dict[int, int]:
    """Map the index of each span that may be cut, and is longer than `characters`, to that number."""
    return {
        index: characters
        for index, span in enumerate(rendered.spans)
        if span.slot.cut not in ("never", "random") and span.end - span.start > characters
    }


def _shorten(text: Tokenized, backend: Backend) -> None:
    """Leave about `characters_to_keep` of each long span, at the end or ends that its cut keeps."""
    if not text.characters_to_keep:
        return
    spans, omissions = text.original.spans, {}
    for index, characters in text.characters_to_keep.items():
        segment = text.original.segments[spans[index].segment]
        if omission := _omission_of(segment, spans[index], characters, backend.split_points):
            omissions[index] = omission
    shorter = text.original
    for index, omission in sorted(omissions.items(), key=lambda item: -item[1].start):
        shorter = _without(shorter, spans[index].segment, omission.start, omission.stop)
    for index, omission in omissions.items():
        omission.position = shorter.spans[index].start + omission.start - spans[index].start
    text.rendered, text.omissions = shorter, omissions
    text.needs_offsets |= any(spans[index].slot.cut != "end" for index in omissions)


def _omission_of(segment: str, span: Span, characters: int, split_points: SplitPoints) -> Omission | None:
    if span.end - span.start <= characters:
        return None
    kept_at_start = {"end": characters, "middle": characters // 2}.get(span.slot.cut or "", 1)
    start = split_points.first(segment, span.start + kept_at_start, span.end)
    if start is None:
        return None
    ends_segment = span.slot.cut == "end" and span.end == len(segment)
    stop = span.end if ends_segment else split_points.last(segment, start, span.end - (characters - kept_at_start))
    return Omission(start, stop) if stop and stop > start else None


def _without(rendered: RenderedText, segment: int, start: int, stop: int) -> RenderedText:
    """Return a copy that lacks these characters of a segment, and in which all later positions have moved up."""

    def shift(position: int) -> int:
        return position - (stop - start) if position >= stop else position

    def shift_all(ranges: Sequence[CharRange]) -> list[CharRange]:
        return [(shift(first), shift(end)) for first, end in ranges]

    segments = list(rendered.segments)
    segments[segment] = segments[segment][:start] + segments[segment][stop:]
    spans = [
        span._replace(start=shift(span.start), end=shift(span.end)) if span.segment == segment else span
        for span in rendered.spans
    ]
    prompt_end = rendered.prompt_end
    if prompt_end is not None and segment == len(segments) - 1:
        prompt_end = shift(prompt_end)
    return replace(
        rendered,
        segments=segments,
        spans=spans,
        prompt_end=prompt_end,
        turns=shift_all(rendered.turns),
        exchanges=list(map(shift_all, rendered.exchanges)),
        after_answer=shift_all(rendered.after_answer),
        images=[each._replace(start=shift(each.start), end=shift(each.end)) for each in rendered.images],
    )


def _kept_enough(text: Tokenized, index: int, limit: int) -> bool:
    """Return whether a shortened span still has so many tokens that its cut is sure to cover its omission."""
    span = text.rendered.spans[index]
    start, stop = text.within(span)
    if stop - start <= limit:
        return False
    join = text.offsets[span.segment].first_starting_from(text.omissions[index].position) if text.offsets else stop
    before, after = join - start, stop - join
    if span.slot.cut == "middle":
        return min(before, after) > limit // 2
    return (before if span.slot.cut == "end" else after) >= limit


def _count_omitted_tokens(text: Tokenized, backend: Backend, limit: int) -> None:
    """Count until the spans' order by length is known, since the longest gets the odd token of shared room."""
    sizes = [stop - start for start, stop in map(text.within, text.rendered.spans)]
    if sum(size > limit for size in sizes) < 2:
        return
    shortest_first = sorted(text.omissions, key=lambda index: text.omissions[index].stop - text.omissions[index].start)
    for index in shortest_first:
        omission, span = text.omissions[index], text.original.spans[index]
        segment = text.original.segments[span.segment]
        escaping = bool(span.slot.escape and backend.control_pattern.search(segment, omission.start, omission.stop))
        for count in backend.count_tokens(segment, omission.start, omission.stop, escaping=escaping):
            omission.tokens += count
            if index == shortest_first[-1] and sizes[index] + omission.tokens > max(sizes):
                break
        sizes[index] += omission.tokens
