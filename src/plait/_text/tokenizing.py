"""Tokenize texts as cheaply as each allows: offsets, escaping and the whole of a long text only where needed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from plait._core.errors import Fault, show
from plait._core.ragged import Array
from plait._text.backend import Backend
from plait._text.offsets import Offsets
from plait._text.rendered import RenderedText, Span
from plait._text.shortening import Omission, shorten, splits_into_words

_CHARACTERS_PER_TOKEN = 6  # a little over English's, so that a shortened text seldom needs a second try


@dataclass(slots=True)
class Tokenized:
    """The ids of each segment of `rendered`, which is `whole` less an `omission`, if there is one."""

    whole: RenderedText
    rendered: RenderedText
    wants_offsets: bool
    omission: Omission | None = None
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
    characters = 0
    if limit is not None:
        characters = 0 if whole or not splits_into_words(backend) else _CHARACTERS_PER_TOKEN * limit + 16
        for row in rows:
            if sum(map(len, row.rendered.segments)) > 4 * limit:  # likely to be cut
                row.wants_offsets |= not row.rendered.is_bare
                _shorten(row, characters)
    pending = rows
    while pending:
        characters *= 3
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
                elif row.omission and not _kept_enough(row, row.omission, limit):
                    _shorten(row, characters)
                elif not row.wants_offsets and _may_overflow(row, limit) and not row.rendered.is_bare:
                    row.wants_offsets = True
                else:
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


def _shorten(row: Tokenized, characters: int) -> None:
    row.rendered, row.omission = (characters and shorten(row.whole, characters)) or (row.whole, None)
    if row.omission and row.rendered.spans[row.omission.span].slot.cut != "end":
        row.wants_offsets = True


def _kept_enough(row: Tokenized, omission: Omission, limit: int) -> bool:
    """Whether the cut will take the place of the omission, and share out the room as it would for the whole text."""
    sizes = [stop - start for start, stop in map(row.within, row.rendered.spans)]
    if sizes.pop(omission.span) <= limit or any(size > limit for size in sizes):
        return False
    span = row.rendered.spans[omission.span]
    start, stop = row.within(span)
    seam = row.offsets[span.segment].starting_from(omission.at) if row.offsets else stop
    if span.slot.cut == "middle":
        return min(seam - start, stop - seam) > limit // 2
    return (seam - start if span.slot.cut == "end" else stop - seam) >= limit


def _trusted_controls(rendered: RenderedText, backend: Backend) -> list[list[tuple[int, int]]]:
    """For each segment, where its template names a control token."""
    found = []
    for number, text in enumerate(rendered.segments):
        quoted = sorted(span[1:3] for span in rendered.spans if span.segment == number and span.slot.escape)
        places, cursor = [], 0
        for start, end in [*quoted, (len(text), len(text))]:
            if start > cursor:
                places += [match.span() for match in backend.control_pattern.finditer(text, cursor, start)]
            cursor = max(cursor, end)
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
    cure = "Remove that part, or allow control tokens with Slot(escape=False)"
    return Fault("control token", span.name if span else None, problem, cure)
