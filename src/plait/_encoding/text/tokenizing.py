"""Tokenize texts as cheaply as each allows: offsets, escaping and the whole of a long text only where needed."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from plait._core.errors import Fault, show
from plait._core.ragged import Array
from plait._encoding.text.backend import Backend
from plait._encoding.text.offsets import Offsets
from plait._encoding.text.rendered import RenderedText, Span
from plait._encoding.text.shortening import Omission, shorten

_CHARACTERS_PER_TOKEN = 6  # a little over English's, so that a shortened text seldom needs a second try


@dataclass(slots=True)
class Tokenized:
    """The ids of each segment of `rendered`, which is `whole` less the `omissions`.

    Those go by their span's number, as do the characters that are to be `kept` of each long span.
    """

    whole: RenderedText
    rendered: RenderedText
    wants_offsets: bool
    kept: dict[int, int] = field(default_factory=dict)
    omissions: dict[int, Omission] = field(default_factory=dict)
    escaping: bool = False
    ids: Sequence[Array] = ()
    offsets: Sequence[Offsets] = ()
    fault: Fault | None = None

    def touching(self, segment: int, start: int, end: int) -> tuple[int, int]:
        """The tokens that hold any of these characters."""
        if not self.offsets:
            return 0, len(self.ids[segment])
        first = self.offsets[segment].ending_after(start)
        return first, self.offsets[segment].starting_from(end) if end > start else first

    def within(self, span: Span) -> tuple[int, int]:
        """The tokens that hold nothing but a slot's text, and the space before it."""
        if not self.offsets:
            return 0, len(self.ids[span.segment])
        offsets, spaced = self.offsets[span.segment], self.rendered.segments[span.segment].endswith(" ", 0, span.start)
        first = max(offsets.starting_from(span.start - spaced), offsets.ending_after(span.start))
        return first, max(first, offsets.ending_after(span.end))


def tokenize(
    rendered_texts: Sequence[RenderedText],
    backend: Backend,
    *,
    limit: int | None,
    offsets: bool,
    whole: bool,
    fast: bool,
    words: bool = False,
) -> list[Tokenized]:
    """`offsets` finds the slots of every text, not only of those over `limit`, and `words` the tokenizer's words too.

    With `whole`, no text is left out, and the offsets reach every character, even in a text that is one bare slot.
    """
    rows = [Tokenized(rendered, rendered, offsets and (whole or not rendered.is_bare)) for rendered in rendered_texts]
    if limit is not None:
        for row in rows:
            if sum(map(len, row.rendered.segments)) > 4 * limit:  # likely to be cut
                row.wants_offsets |= not row.rendered.is_bare
                row.kept = {} if whole else _long_spans(row.whole, _CHARACTERS_PER_TOKEN * limit + 16)
                _shorten(row, backend)
    pending = rows
    while pending:
        plain = [row for row in pending if not row.wants_offsets]
        located = [row for row in pending if row.wants_offsets and not row.escaping]
        escaping = [row for row in pending if row.escaping]
        pending = []
        for batch in filter(None, (plain, located, escaping)):
            for row, controls in zip(batch, _encode(batch, backend, fast, words), strict=True):
                if controls and controls > sum(map(len, _trusted_controls(row.rendered, backend))):
                    if row.escaping:
                        row.fault = _inescapable(row.rendered)
                        continue
                    row.escaping = row.wants_offsets = True
                elif controls and sum((ids == backend.hole_id).sum() for ids in row.ids) != len(row.rendered.holes):
                    row.fault = Fault("bad text", None, "its text holds the noncharacter U+FDD0", "Remove it")
                    continue
                elif limit is None:
                    continue
                elif scant := [number for number in row.omissions if not _kept_enough(row, number, limit)]:
                    row.kept |= {number: 3 * row.kept[number] for number in scant}
                    _shorten(row, backend)
                elif not row.wants_offsets and _may_overflow(row, limit) and not row.rendered.is_bare:
                    row.wants_offsets = True
                else:
                    _count_omissions(row, backend, limit)
                    continue
                pending.append(row)
    return rows


def _encode(rows: list[Tokenized], backend: Backend, fast: bool, words: bool) -> list[int]:
    """Fill in rows that all need the same treatment, and count the control tokens of each."""
    offsets: list[Offsets] = []
    if rows[0].escaping:
        texts = [text for row in rows for text in _aliased(row.rendered, backend)]
    else:
        texts = [text for row in rows for text in row.rendered.segments]
    if rows[0].wants_offsets:
        ids, offsets = backend.encode_with_offsets(texts, escaping=rows[0].escaping, words=words)
    else:
        ids = backend.encode(texts, fast=fast)
    values, bounds, counts = ids.values, ids.offsets.tolist(), backend.count_controls(ids).tolist()
    controls, start = [], 0
    for row in rows:
        stop = start + len(row.rendered.segments)
        row.ids = [values[bounds[segment] : bounds[segment + 1]] for segment in range(start, stop)]
        row.offsets = offsets[start:stop]
        controls.append(sum(counts[start:stop]))
        start = stop
    return controls


def _may_overflow(row: Tokenized, limit: int) -> bool:
    rendered = row.rendered
    return rendered.frame.size + sum(map(len, row.ids)) > limit or max(map(len, rendered.holes), default=0) > 1


def _long_spans(rendered: RenderedText, characters: int) -> dict[int, int]:
    spans = enumerate(rendered.spans)
    return {n: characters for n, span in spans if span.slot.cut != "never" and span.end - span.start > characters}


def _shorten(row: Tokenized, backend: Backend) -> None:
    if row.kept:
        row.rendered, row.omissions = shorten(row.whole, row.kept, backend.gaps)
        row.wants_offsets |= any(row.whole.spans[number].slot.cut != "end" for number in row.omissions)


def _kept_enough(row: Tokenized, number: int, limit: int) -> bool:
    """Whether the cut of the span with this number is sure to take the place of its omission."""
    span = row.rendered.spans[number]
    start, stop = row.within(span)
    seam = row.offsets[span.segment].starting_from(row.omissions[number].at) if row.offsets else stop
    if stop - start <= limit:
        return False
    if span.slot.cut == "middle":
        return min(seam - start, stop - seam) > limit // 2
    return (seam - start if span.slot.cut == "end" else stop - seam) >= limit


def _count_omissions(row: Tokenized, backend: Backend, limit: int) -> None:
    """Where several slots are over the limit, an odd token goes to the longest. So count until their order is known."""
    if not row.omissions:
        return
    sizes = [stop - start for start, stop in map(row.within, row.rendered.spans)]
    if sum(size > limit for size in sizes) < 2:
        return
    in_order = sorted(row.omissions, key=lambda number: row.omissions[number].stop - row.omissions[number].start)
    for number in in_order:
        omission, span = row.omissions[number], row.whole.spans[number]
        text = row.whole.segments[span.segment]
        escaping = span.slot.escape and bool(backend.control_pattern.search(text, omission.start, omission.stop))
        for count in backend.count(text, omission.start, omission.stop, escaping=escaping):
            omission.tokens += count
            if number == in_order[-1] and sizes[number] + omission.tokens > max(sizes):
                break
        sizes[number] += omission.tokens


def _trusted_controls(rendered: RenderedText, backend: Backend) -> list[list[tuple[int, int]]]:
    """For each segment, where it names a control token that is meant as one."""
    found = []
    for number, text in enumerate(rendered.segments):
        quoted = sorted(span[1:3] for span in rendered.spans if span.segment == number and span.slot.escape)
        places, cursor = [], 0
        for start, end in [*quoted, (len(text), len(text))]:
            if start > cursor:
                places += [match.span() for match in backend.control_pattern.finditer(text, cursor, start)]
            cursor = max(cursor, end)
        if rendered.unescaped:
            places = sorted({*places, *(match.span() for match in re.finditer(re.escape(rendered.unescaped), text))})
        found.append(places)
    return found


def _aliased(rendered: RenderedText, backend: Backend) -> list[str]:
    """An alias is as long as its token's name, so no offset moves."""
    texts = []
    for text, places in zip(rendered.segments, _trusted_controls(rendered, backend), strict=True):
        pieces, cursor = [], 0
        for start, end in places:
            pieces += [text[cursor:start], backend.aliases[text[start:end]]]
            cursor = end
        texts.append("".join(pieces) + text[cursor:])
    return texts


def _inescapable(rendered: RenderedText) -> Fault:
    span = max(rendered.spans, key=lambda span: span.end - span.start, default=None)
    text = rendered.segments[span.segment][span.start : span.end] if span else rendered.segments[0]
    problem = f"the tokenizer turns part of {show(text)} into a control token, even when it is escaped"
    cure = "Remove that part, or allow control tokens with escape=False"
    return Fault("control token", span.name if span else None, problem, cure)
