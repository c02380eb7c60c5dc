"""What `Text` and `Chat` share: each distinct row is rendered, tokenized and stored once."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from plait._core.columns import Columns
from plait._core.errors import Fault, SpecError, show
from plait._core.hashing import mix
from plait._core.notes import Note
from plait._core.padding import IGNORED
from plait._core.ragged import Array
from plait._core.revision import OTHER_TOKENS, OTHER_VERDICT
from plait._fields.choices import Choices, tails_of
from plait._fields.chunks import ChunkedContext
from plait._fields.lines import as_sibling, line_columns
from plait._fields.node import Digest, Extent, Part, Scene, Site
from plait._fields.rows import Rows
from plait._fields.stream import Stream, StreamNode
from plait._layouts import Canvas
from plait._text.draft import Draft, Kind
from plait._text.encoding import Rules, encode_drafts
from plait._text.line import Line
from plait._text.slot import Slot
from plait._text.tokenizer import Frame, Tokenizer


@dataclass(frozen=True, kw_only=True)
class Rendered(Stream):
    """More options of `Text` and `Chat`.

    Args:
        slots: The rules for each column that needs any.
        shift: Leave the last token out of the inputs, and give `shift_labels`, which line up with the logits.
        share_cut: In a group, cut the prompts of a record's members alike, as its longest member needs.
    """

    slots: Mapping[str, Slot] = field(default_factory=dict)
    shift: bool = False
    share_cut: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "slots", dict(self.slots or {}))
        for name, slot in self.slots.items():
            if not isinstance(slot, Slot):
                raise SpecError(f"slots[{name!r}] must be a Slot, not {show(slot)}.")

    def _as_prompt(self, *, numbered: bool) -> Rendered:
        """Padded on the left, so that every row ends where its answer starts; a decoder's own stream stays as it is.

        `generate` makes its own position ids, and older versions never advance those that they are given. So only a
        stream that is `numbered`, one meant for a plain forward pass, has them.
        """
        if self.shift:
            return replace(self, layout="padded")
        width = self.width if self.layout == "padded" else None
        numbered = numbered if self.position_ids is None else self.position_ids
        return replace(self, layout="padded", padding_side="left", position_ids=numbered, width=width)


class Reading(NamedTuple):
    """A chunk's rows. Equal `identities` give equal drafts. `answers` holds the text of a slot with choices."""

    identities: list[str]
    draft: Callable[[int], Draft]
    answers: Sequence[str] = ()


class RenderedNode(StreamNode):
    """`answers` says that part of the text is an answer, before which inference ends the stream."""

    may_be_empty = False

    def __init__(
        self,
        field: Rendered,
        site: Site,
        tokenizer: Tokenizer,
        frames: Sequence[Frame],
        *,
        answers: bool,
        supervise_all: bool = False,
    ) -> None:
        super().__init__(site)
        chunked = [slot.chunks for slot in field.slots.values() if slot.chunks]
        constrained = [slot for slot in field.slots.values() if slot.choices]
        if len(chunked) > 1 or len(constrained) > 1:
            raise SpecError(f"{self.name!r} may have one slot with chunks and one with choices.")
        if field.share_cut and not site.in_group:
            raise SpecError(f"share_cut is for the members of a group, and {self.name!r} is in none.")
        if field.shift and not (answers or supervise_all):
            raise SpecError(f"shift moves the labels, and {self.name!r} has none. Supervise it, or one of its slots.")

        traits = tokenizer.traits
        self.tokenizer, self.pad_id, self.limit = tokenizer, traits.pad_id, field._limit(traits.max_length)
        is_scored = site.in_group and not (
            constrained and site.revision > 1
        )  # a member's own text is what is asked about
        self.is_prompt = answers and site.inference and not is_scored
        self.shift = int(field.shift and not self.is_prompt)
        shaped = field._as_prompt(numbered=bool(chunked or constrained)) if self.is_prompt else field
        self.layout = shaped._layout("right" if field.shift else traits.padding_side, traits.first_position)
        self.context = ChunkedContext(chunked[0], self.path, field.pad_to_multiple_of) if chunked else None
        self.choices: Choices | None = None
        self.has_kinds, self.supervise_all, self._share_cut = answers or bool(chunked), supervise_all, field.share_cut
        self._types = None
        if traits.takes_types:
            plain = all(frame.has_plain_types for frame in frames)
            self._types = "tokens" if not plain else "split" if any(len(f.ids) > 2 for f in frames) else "zeros"
        supervised = (answers or supervise_all) and not self.is_prompt
        self.labels = ("shift_labels" if field.shift else "labels") if supervised else None
        self.inputs = (*self._structure_keys(), *["token_type_ids"] * traits.takes_types, *filter(None, [self.labels]))
        self.keys = (self.name, *["placeholders", "chunks"] * len(chunked), *["choices"] * len(constrained))
        # Choices keep room for their first token themselves, in inference too.
        limit = self.limit and self.limit + (field.shift if constrained else self.shift)
        chunks, may_cut = next(iter(chunked), None), field.too_long == "cut"
        self._rules = Rules(tokenizer, limit, chunks=chunks, may_cut=may_cut, revision=site.revision)
        self._had_more_room = field.shift and self.is_prompt and not constrained

    @abstractmethod
    def _read(self, rows: Rows, part: Part) -> Reading: ...

    def _constrain(self, column: str, answers: Sequence[str], sample: Callable[[str, int], Draft]) -> None:
        """`sample` renders a whole, made-up row with the given answer, by the rules of the given revision."""
        self._sample = sample
        self.choices = Choices(column, answers, self._samples(answers, self.site.revision), prompt_only=self.is_prompt)

    def _samples(self, answers: Sequence[str], revision: int) -> list[Line]:
        drafts = [self._sample(answer, revision) for answer in answers]
        return encode_drafts(drafts, replace(self._rules, limit=None, labelled=True, revision=revision))[0]

    @cached_property
    def _cut_otherwise_in_revision_1(self) -> bool:
        if self.choices:
            return self.choices.tails != tails_of(self._samples(self.choices.answers, 1))
        return self._had_more_room

    def _notes_of(self, line: Line, is_faulty: bool) -> list[Note]:
        was_over = is_faulty or bool(line.cuts)
        became_a_prompt = self.is_prompt and self.site.in_group
        if became_a_prompt or (was_over and (OTHER_TOKENS in line.notes or self._cut_otherwise_in_revision_1)):
            return [*line.notes, OTHER_VERDICT]
        return line.notes

    def encode(self, rows: Rows, part: Part) -> Digest:
        reading, pool = self._read(rows, part), part.pool(self.path)
        golds = self.choices.read(rows, reading.answers) if self.choices else [-1] * len(rows)
        if self.served:
            pool.forget()  # a sibling will ask about these rows' lines, and those of earlier chunks are gone
        identities, base = list(map(_identity, reading.identities)), len(pool)
        refs, new = pool.assign(None if self._share_cut or part.is_table else identities, len(rows))

        drafts, faults = {}, {}
        for number, row in enumerate(new):
            try:
                if identities[row] is None:
                    raise Fault("bad text", None, "its text holds half of a surrogate pair", "Remove that escape")
                drafts[number] = reading.draft(row)
            except Fault as fault:
                faults[number] = fault
        golds = [golds[row] for row in new]
        siblings = [rows.owner(new[number]) for number in drafts] if self._share_cut else None
        lines, notes = self._finish(drafts, faults, golds, siblings, part.fast)
        pool.extend(*self._store(lines, golds, part), faults, notes)

        for row, ref in enumerate(refs.tolist() if pool.faults or pool.notes else ()):
            if ref in pool.faults:
                rows.fail(row, pool.faults[ref])
            for note in pool.notes.get(ref, ()):
                rows.note(row, note)
        part.columns[self._ref] = refs
        if self.served:
            part.siblings[self.path] = as_sibling([lines[ref - base] for ref in refs.tolist()], self.shift)
        return Digest(pool.keys[refs], pool.cut[refs])

    def _finish(
        self,
        drafts: dict[int, Draft],
        faults: dict[int, Fault],
        golds: list[int],
        siblings: list[int] | None,
        fast: bool,
    ) -> tuple[list[Line | None], dict[int, list[Note]]]:
        """Each new row's line, or else None and an entry in `faults`; and the notes of those that have any."""
        reserved = None
        if self.choices:
            reserved = [self.choices.room(golds[number]) for number in drafts]
        elif self.is_prompt:
            reserved = [self.site.new_tokens or 0] * len(drafts)
        rules = replace(self._rules, labelled=self.has_kinds or self.served, whole=self.served or self._share_cut)
        encoded, found = encode_drafts(list(drafts.values()), rules, reserved=reserved, siblings=siblings, fast=fast)
        lines: list[Line | None] = [None] * len(golds)
        notes = {}
        for place, (number, line) in enumerate(zip(drafts, encoded, strict=True)):
            fault = found.get(place) or (self.choices.check(line, golds[number]) if self.choices else None)
            if fault is None and len(line) <= self.shift and not self.may_be_empty:
                column = next((span.name for span in reversed(line.source.draft.spans)), None)
                fault = Fault("empty text", column, "it gives no tokens", "Fill it in, or skip it with on_error='skip'")
            if fault:
                faults[number] = fault
            else:
                lines[number] = line
            if own := self._notes_of(line, fault is not None):
                notes[number] = own
        return lines, notes

    def _store(self, lines: list[Line | None], golds: list[int], part: Part) -> Digest:
        columns = line_columns(lines, self.tokenizer.dtype, kinds=self.has_kinds, types=self._types)
        if self.context:
            columns["key"] = mix(columns["key"], self.context.encode(lines, part))
        if self.choices:
            columns["gold"] = self.choices.column(lines, golds)
        part.columns |= {f"{self.path}.{name}": values for name, values in columns.items()}
        return Digest(columns["key"], np.diff(columns["cuts.offsets"]) > 0)

    def extents(self, columns: Columns, rows: Array) -> Iterator[tuple[str, Extent]]:
        yield from super().extents(columns, rows)
        if self.context:
            yield self.context.path, self.context.extent(columns, self.stored_rows(columns, rows))

    def _lay_out_rest(self, stored: Array, starts: Array, canvas: Canvas, scene: Scene, out: dict[str, Any]) -> None:
        columns, stream = scene.columns, out[self.name]
        if self._types == "tokens":
            stream["token_type_ids"] = canvas.fill(columns[f"{self.path}.types"], starts, 0)
        elif self._types:
            split = columns[f"{self.path}.split"].take(stored) if self._types == "split" else None
            if split is not None and self.shift:
                split = np.minimum(split, canvas.lengths)
            stream["token_type_ids"] = canvas.ones_from(split)
        if self.labels:
            labels = canvas.fill(columns[self._ids], starts + self.shift, IGNORED)
            if self.has_kinds:
                kinds = canvas.fill(columns[f"{self.path}.kinds"], starts + self.shift, 0, np.uint8)
                ignored = kinds == Kind.PLACEHOLDER.value if self.supervise_all else kinds != Kind.SUPERVISED.value
                np.copyto(labels, IGNORED, where=ignored)
            stream[self.labels] = self._as_labels(labels, canvas, scene)
        if self.context:
            self.context.lay_out(stored, canvas, scene, out)
        if self.choices:
            out["choices"] = self.choices.lay_out(columns[f"{self.path}.gold"][stored], canvas, filler=scene.filler)


def _identity(text: str) -> bytes | None:
    """A digest, so that a part does not hold on to its texts. None for text that is not valid Unicode."""
    try:
        return xxhash.xxh3_128_digest(text.encode())
    except UnicodeEncodeError:
        return None
