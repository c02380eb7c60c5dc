"""What `Text` and `Chat` share: a template, a tokenizer and slots."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import Fault, SpecError, show
from plait._core.notes import Note
from plait._core.ragged import Array, Ragged, count_in_ranges, offsets_of, owners, starts_and_lengths
from plait._core.randomness import hash_with
from plait._core.trie import Sharing
from plait._encoding.fields.choices import Choices
from plait._encoding.fields.chunks import ChunkedContext
from plait._encoding.fields.distinct_rows import NewRows, Reading
from plait._encoding.fields.labels import Labels
from plait._encoding.fields.node import BatchContext, EncodeState, FieldColumns, FieldPath, RowKeys
from plait._encoding.fields.rows import Rows, Subset
from plait._encoding.fields.stream import Stream, StreamNode
from plait._encoding.fields.token_rows import as_sibling, joined, token_columns, windows_of
from plait._encoding.fields.type_ids import TypeIds
from plait._encoding.layouts import Layout
from plait._encoding.text.encoding import Rules, encode_texts
from plait._encoding.text.rendered import REPEATED, Kind, RenderedText, plain_kinds
from plait._encoding.text.slot import Slot
from plait._encoding.text.token_row import TokenRow
from plait._encoding.text.tokenizer import Frame, Tokenizer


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

    def _limit(self) -> int | None:
        by_default = vars(self)["tokenizer"].traits.max_length, self.width  # each subclass declares its tokenizer
        return self.max_length or min(filter(None, by_default), default=None)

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


class RenderedNode(StreamNode):
    """Wires a stream of text together from `NewRows`, `Labels`, `TypeIds`, `ChunkedContext` and `Choices`.

    A row without tokens is a fault, unless the stream `may_be_empty`.
    """

    tokenizer: Tokenizer
    may_be_empty = False

    def __init__(
        self,
        field: Rendered,
        where: FieldPath,
        tokenizer: Tokenizer,
        frames: Sequence[Frame],
        *,
        answers: bool,
        supervise_all: bool = False,
    ) -> None:
        """`answers` says that part of the text is an answer."""
        super().__init__(where)
        _check(field, where, has_labels=answers or supervise_all)
        chunks = next((slot.chunks for slot in field.slots.values() if slot.chunks), None)
        has_choices = any(slot.choices for slot in field.slots.values())
        traits = tokenizer.traits
        self.tokenizer, self.pad_id, self.limit = tokenizer, traits.pad_id, field._limit()

        # In inference a member keeps its answer, which is what gets scored. A choice does not.
        keeps_answer = where.in_group and not has_choices
        self.is_prompt = answers and where.inference and not keeps_answer
        self.shift = int(field.shift and not self.is_prompt)
        shaped = field._as_prompt(numbered=bool(chunks or has_choices)) if self.is_prompt else field
        self.layout = shaped._layout("right" if field.shift else traits.padding_side, traits.first_position)

        self.context = ChunkedContext(chunks, self.path, field.pad_to_multiple_of) if chunks else None
        self._learns_windows = any(
            slot.cut == "window" and (supervise_all or slot.supervise) for slot in field.slots.values()
        )
        self._has_kinds, self._share_cut = answers or bool(chunks) or self._learns_windows, field.share_cut
        self._type_ids = TypeIds.for_frames(frames) if traits.takes_types else None
        self._labels = None
        if (answers or supervise_all) and not self.is_prompt:
            key = "shift_labels" if field.shift else "labels"
            self._labels = Labels(key, self.names, supervise_all, self._has_kinds)
        self._name_entries(has_choices)

        # A shifted row stores one token more than it lays out. Choices keep room for that one in inference too.
        extra = field.shift if has_choices else self.shift
        limit, may_cut = self.limit and self.limit + extra, field.too_long == "cut"
        self._rules = Rules(tokenizer, limit, chunks=chunks, may_cut=may_cut, learns_all=supervise_all)

    def _name_entries(self, has_choices: bool) -> None:
        self.inputs = self._structure_keys()
        self.token_columns = (self.names.ids, self.names.kinds, self.names.types)
        if self._type_ids:
            self.inputs += ("token_type_ids",)
        if self._labels:
            self.inputs += (self._labels.key,)
        if self.context:
            self.keys += ("placeholders", "chunks")
            self.token_columns += (self.context.names.ids,)
        if has_choices:
            self.keys += ("choices",)

    @abstractmethod
    def _read(self, rows: Rows, state: EncodeState) -> Reading: ...

    def _constrain(self, column: str, answers: Sequence[str], sample: Callable[[str], RenderedText]) -> None:
        """`sample` renders a whole, made-up row with the given answer."""
        samples, _ = encode_texts(list(map(sample, answers)), replace(self._rules, limit=None, labelled=True))
        self.choices = Choices(column, answers, samples, prompt_only=self.is_prompt)

    def encode(self, rows: Rows, state: EncodeState) -> FieldColumns:
        reading, seen = self._read(rows, state), state.deduplicator(self.path)
        if reading.sizes is not None:
            rows = Subset(rows, owners(np.array(reading.sizes, np.int64)).tolist())
        golds = self.choices.read(rows, reading.answers) if self.choices else [-1] * len(rows)
        if self.served:
            seen.forget()  # a sibling will ask about these rows' tokens, and those of earlier chunks are gone
        earlier = len(seen)
        new = NewRows.find(reading, seen, merge=not (self._share_cut or state.is_table))
        golds = [golds[row] for row in new.firsts]
        rules, is_whole = self._rules, self._rules.whole or self.served or self._share_cut
        new.tokenize(
            replace(rules, labelled=rules.labelled or self._has_kinds or self.served, whole=is_whole),
            partial(self._fault_of, golds),
            self._notes_of,
            reserved=self._room_for_answers([golds[number] for number in new.rendered]),
            siblings=[rows.owner(new.firsts[number]) for number in new.rendered] if self._share_cut else None,
            fast=state.fast,
        )
        columns = self._columns_of(new.token_rows, golds, state)
        new_keys = RowKeys(columns[self.names.key], np.diff(columns[f"{self.names.cuts}.offsets"]) > 0)
        sizes = [len(windows_of(token_row)) for token_row in new.token_rows] if rules.windows else []
        seen.extend(*(new_keys.folded(offsets_of(sizes)) if rules.windows else new_keys), new.faults, new.notes)
        new.report(seen, rows)
        if self.served:
            token_rows = [new.token_rows[ref - earlier] for ref in new.refs.tolist()]
            state.siblings[self.path] = as_sibling(token_rows, self.shift)

        keys = RowKeys(seen.keys[new.refs], seen.cut[new.refs])
        if rules.windows:
            refs = seen.windows_of(new.refs, sizes)
        elif reading.sizes is not None:
            refs = Ragged.from_lengths(new.refs, reading.sizes)
            keys = keys.folded(refs.offsets)
        else:
            return FieldColumns(columns | {self.names.ref: new.refs}, keys)
        by_record = {self.names.ref: refs.values, self.names.row_bounds: refs.offsets, self.names.record_key: keys.keys}
        return FieldColumns(columns | by_record, keys)

    def _room_for_answers(self, golds: list[int]) -> list[int] | None:
        if self.choices:
            return list(map(self.choices.room, golds))
        return [self.where.new_tokens or 0] * len(golds) if self.is_prompt else None

    def _fault_of(self, golds: list[int], number: int, token_row: TokenRow) -> Fault | None:
        if self.choices:
            faults = (self.choices.check(window, golds[number]) for window in token_row.windows or [token_row])
            if fault := next(filter(None, faults), None):
                return fault
        if len(token_row) > self.shift or self.may_be_empty:
            return None
        column = next((span.name for span in reversed(token_row.source.rendered.spans)), None)
        return Fault("empty text", column, "it gives no tokens", "Fill it in, or skip it with on_error='skip'")

    def _notes_of(self, token_row: TokenRow) -> list[Note]:
        return token_row.notes

    def _columns_of(self, token_rows: list[TokenRow | None], golds: list[int], state: EncodeState) -> dict[str, Array]:
        names = self.names
        if self._rules.windows:
            golds = [gold for gold, token_row in zip(golds, token_rows, strict=True) for _ in windows_of(token_row)]
            token_rows = [window for token_row in token_rows for window in windows_of(token_row)]
        columns = token_columns(token_rows, names, self.tokenizer.dtype)
        if self._has_kinds:
            columns[names.kinds] = joined(
                token_rows, _learnt_once if self._learns_windows else TokenRow.edited_kinds, np.uint8
            )
        if self._type_ids:
            columns |= self._type_ids.encode(token_rows, names)
        if self.context:
            context_columns, context_keys = self.context.encode(token_rows, state)
            columns |= context_columns | {names.key: hash_with(columns[names.key], context_keys)}
        if self.choices:
            columns[names.gold] = self.choices.column(token_rows, golds)
        return columns

    def _lay_out_rest(
        self, stored: Array, starts: Array, canvas: Layout, batch: BatchContext, out: dict[str, Any]
    ) -> None:
        columns, stream = batch.columns, out[self.name]
        if self._type_ids:
            stream["token_type_ids"] = self._type_ids.lay_out(columns, self.names, stored, starts, canvas)
        if self._labels:
            labels = self._labels.lay_out(columns, starts + self.shift, canvas)
            stream[self._labels.key] = self._as_labels(labels, canvas, batch)
        if self.context:
            self.context.lay_out(stored, canvas, batch, out)
        if self.choices:
            out["choices"] = self.choices.lay_out(columns[self.names.gold][stored], canvas, filler=batch.filler)

    @property
    def sharing(self) -> Sharing:
        """A tokenizer that ends each text with a special token is an encoder's."""
        if self.context:
            return "nothing"  # the model gets such rows as embeddings
        return "rows" if len(self.tokenizer.frames["single"].ids[-1]) else "prefixes"

    def label_finder(self, columns: Arrays) -> Callable[[Array], Array] | None:
        return partial(self._labels.at, columns) if self._labels else None

    def token_kinds(self, columns: Arrays, places: Array, texts: Sequence[str]) -> Array:
        if not self._has_kinds:
            return plain_kinds(self.tokenizer, columns[self.names.ids].take(places))
        kinds = columns[self.names.kinds].take(places) % REPEATED
        return np.where(kinds == Kind.SUPERVISED, Kind.CONTENT, kinds)

    def are_blank(self, columns: Arrays, stored: Array) -> Array:
        def are_content(places: Array) -> Array:
            return np.isin(columns[self.names.kinds].take(places) % REPEATED, (Kind.CONTENT, Kind.PLACEHOLDER))

        counts = count_in_ranges(are_content, *starts_and_lengths(columns[self.names.offsets], stored))
        return (counts == 0) & counts.any()  # if no row has any, the template has only an answer


def _learnt_once(token_row: TokenRow) -> Array:
    kinds = token_row.edited_kinds()
    for places in token_row.not_owned():
        kinds[places] += REPEATED
    return kinds


def _check(field: Rendered, where: FieldPath, *, has_labels: bool) -> None:
    slots = field.slots.values()
    if sum(bool(slot.chunks) for slot in slots) > 1 or sum(bool(slot.choices) for slot in slots) > 1:
        raise SpecError(f"{where.name!r} may have one slot with chunks and one with choices.")
    if field.share_cut and not where.in_group:
        raise SpecError(f"share_cut is for the members of a group, and {where.name!r} is in none.")
    if field.shift and not has_labels:
        raise SpecError(f"shift moves the labels, and {where.name!r} has none. Supervise it, or one of its slots.")
