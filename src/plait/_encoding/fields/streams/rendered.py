"""The node of `Text` and `Chat`: from rendered texts to stored tokens, and from those to a model's inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from plait._core.arrays import Arrays, ragged_in
from plait._core.errors import Blank, Fault, SpecError
from plait._core.hashing import row_keys
from plait._core.prefixes import Sequences
from plait._core.ragged import Array, Ragged, count_in_ranges, offsets_of, owners, starts_and_lengths
from plait._core.randomness import hash_with
from plait._core.trie import Sharing
from plait._encoding.fields.deduplicator import Deduplicator
from plait._encoding.fields.items import Items, SomeItems
from plait._encoding.fields.node import BatchContext, ContentKeys, EncodeState, FieldArrays, Placement, Request
from plait._encoding.fields.streams.chat_images import ChatImages
from plait._encoding.fields.streams.choices import Choices
from plait._encoding.fields.streams.chunks import ChunkedContext
from plait._encoding.fields.streams.features import Feature, Labels, TokenOffsets, TypeIds
from plait._encoding.fields.streams.masking import Masker
from plait._encoding.fields.streams.renderer import RenderedStream, Renderer, layout_for
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.fields.streams.token_rows import all_windows, as_encoded_stream, joined, token_arrays, windows_of
from plait._encoding.fields.streams.unique_rows import NewRows
from plait._encoding.fields.subjects import first_subjects, rows_of_records
from plait._encoding.text.encoding import EncodeOptions, encode_texts
from plait._encoding.text.rendered import REPEATED, Kind, RenderedText, infer_kinds
from plait._encoding.text.slot import Chunks
from plait._encoding.text.token_row import TokenRow
from plait._encoding.text.tokenizer import Tokenizer
from plait._input.images import StoredImage, first_image_keys, images_in

_Counts = Array | Sequence[int]


class RenderedNode(StreamNode):
    """A stream of text. Its `renderer` makes the texts, and its features add what it has besides the ids."""

    field: RenderedStream
    tokenizer: Tokenizer

    def __init__(self, field: RenderedStream, where: Placement, renderer: Renderer) -> None:
        super().__init__(field, where)
        _check_options(field, where, has_labels=renderer.has_answer or renderer.learns_all)
        self.renderer, self.tokenizer = renderer, renderer.tokenizer
        self.reads, self.also_reads, self.borrows = renderer.reads, renderer.also_reads, renderer.borrows
        self.pad_id = self.tokenizer.pad_id
        self.is_prompt = renderer.is_prompt
        self.shift = int(field.shift and not self.is_prompt)
        self.layout = layout_for(field, renderer)
        self.varies = self.is_masked = renderer.masking is not None
        if renderer.has_windows or renderer.splits_turns:
            self.row_bounds = self.names.row_bounds

        chunks = next((slot.chunks for slot in field.slots.values() if slot.chunks), None)
        self._learns_windows = any(
            slot.cut == "window" and (renderer.learns_all or slot.supervise) for slot in field.slots.values()
        )
        self._has_kinds = renderer.has_answer or chunks is not None or self._learns_windows
        self._encode_options = self._choose_encode_options(chunks)
        self._images = ChatImages(self.names, renderer.processor) if renderer.processor else None
        self.reads_images = self.is_slow_to_lay_out = self._images is not None
        self.subject_names = ("images",) if self._images else ()
        self._features = self._choose_features()
        self.inputs = (*self.layout_keys(), *(key for feature in self._features for key in feature.inputs))
        self.extras = tuple(key for feature in self._features for key in feature.extras)
        self.token_arrays = (self.names.ids, self.names.kinds)
        self.token_arrays += tuple(name for feature in self._features for name in feature.token_arrays)
        if chunks:
            self.context = ChunkedContext(chunks, self.path, field.pad_to_multiple_of)
            self.keys += ("placeholders", "chunks")
            self.token_arrays += (self.context.names.ids,)
        if allowed := renderer.allowed_answers:
            options = replace(
                self._encode_options, limit=None, with_kinds=True, windows=False, tokenize_all=False, words=False
            )
            samples, _ = encode_texts(list(map(allowed.render_sample, allowed.answers)), options)
            self.choices = Choices(allowed.column, allowed.answers, samples, prompt_only=self.is_prompt)
            self.keys += ("choices",)

    def _choose_encode_options(self, chunks: Chunks | None) -> EncodeOptions:
        field, renderer = self.field, self.renderer
        # A shifted row stores one token more than it lays out. Choices keep room for that token in inference too.
        extra = int(field.shift) if renderer.allowed_answers else self.shift
        has_offsets = renderer.offset_slots is not None
        # Offsets, masking and other fields all need to know which token came from where.
        follows_tokens = has_offsets or renderer.masking is not None or bool(self.where.requests)
        return EncodeOptions(
            self.tokenizer,
            None if self.limit is None else self.limit + extra,
            chunks=chunks,
            may_cut=field.too_long == "cut",
            learns_all=renderer.learns_all,
            spares_question=renderer.spares_question,
            windows=renderer.has_windows,
            with_kinds=follows_tokens or self._has_kinds,
            tokenize_all=follows_tokens or renderer.has_windows or field.share_cut,
            words=has_offsets or bool(renderer.masking and renderer.masking.whole_word),
        )

    def _choose_features(self) -> list[Feature]:
        renderer, names, features = self.renderer, self.names, list[Feature]()
        if self._images:
            features.append(self._images)
        elif self.tokenizer.traits.takes_types:
            features.append(TypeIds(names, renderer.special_tokens))
        if (renderer.has_answer or renderer.learns_all) and not self.is_prompt:
            features.append(Labels(names, shift=self.shift, learns_all=renderer.learns_all, has_kinds=self._has_kinds))
        if renderer.masking:
            features.append(Masker(names, renderer.masking, self.tokenizer))
        if renderer.offset_slots is not None:
            features.append(TokenOffsets(names, renderer.offset_slots))
        return features

    def slot_of(self, request: Request) -> str | None:
        return self.renderer.slot_of(request)

    @property
    def stands_alone(self) -> bool:
        """Whether a row's tokens depend on its own columns only, so that a table can hold them."""
        return not (self.where.requests or self.borrows or self.field.share_cut)

    @cached_property
    def prompt(self) -> list[int]:
        if not self.renderer.opening:
            return []
        around = self.renderer.special_tokens[0]
        [token_row], _ = encode_texts(
            [RenderedText([self.renderer.opening], [], around)], EncodeOptions(self.tokenizer)
        )
        return token_row.edited_ids()[: len(token_row) - len(around.ids[-1])].tolist()

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        """Read the items, tokenize the rows that are new, and point each item at its stored rows.

        A row's *gold* is the number of its answer among the stream's choices, or -1 if it has none.
        """
        unrendered = self.renderer.read(items, state)
        rows = items if unrendered.sizes is None else SomeItems(items, owners(np.array(unrendered.sizes, int)).tolist())
        golds = self.choices.read(rows, unrendered.answers) if self.choices else [-1] * len(rows)

        seen = state.deduplicator(self.path)
        if self.where.requests:
            seen.forget()  # another field will ask about these rows' tokens, and those of earlier chunks are gone
        stored_before = len(seen)
        new = NewRows.render(unrendered, seen, merge=not (self.field.share_cut or state.is_table))
        golds = [golds[row] for row in new.firsts]
        new.tokenize(
            self._encode_options,
            partial(self._fault_of, golds),
            reserved=self._room_for_answers([golds[number] for number in new.rendered]),
            siblings=[rows.owner(new.firsts[number]) for number in new.rendered] if self.field.share_cut else None,
            fast=state.fast,
        )
        arrays = self._arrays_of(new.token_rows, golds, state)
        if self.where.requests:
            token_rows = [new.token_rows[ref - stored_before] for ref in new.refs.tolist()]
            state.streams[self.path] = as_encoded_stream(token_rows, self.shift)

        windows = [len(windows_of(token_row)) for token_row in new.token_rows] if self.renderer.has_windows else []
        encoded = self._with_refs(arrays, new, seen, windows, unrendered.sizes)
        new.report(seen, rows)
        if self.where.main and not self.where.inference and (self.renderer.masking or self._learns_windows):
            skip_blank_documents(items, {name: items.column(name) for name in self.renderer.slots})
        return encoded

    def _room_for_answers(self, golds: list[int]) -> list[int] | None:
        """Return how many tokens of the limit each row must leave free."""
        if self.choices:
            return list(map(self.choices.room, golds))
        return [self.where.new_tokens or 0] * len(golds) if self.is_prompt else None

    def _fault_of(self, golds: list[int], number: int, token_row: TokenRow) -> Fault | None:
        if self._images and (fault := self._images.check(token_row)):
            return fault
        if self.choices:
            for window in token_row.windows or [token_row]:
                if fault := self.choices.check(window, golds[number]):
                    return fault
        if len(token_row) > self.shift or self.renderer.may_be_empty:
            return None
        column = next((span.name for span in reversed(token_row.tokenized.rendered.spans)), None)
        return Fault("empty text", column, "it gives no tokens", "Fill it in, or skip it with on_error='skip'")

    def _arrays_of(self, token_rows: list[TokenRow | None], golds: list[int], state: EncodeState) -> dict[str, Array]:
        """Return the arrays to store for the new rows. Each window is stored as a row of its own."""
        names, windows = self.names, token_rows
        if self.renderer.has_windows:
            golds = [gold for gold, token_row in zip(golds, token_rows, strict=True) for _ in windows_of(token_row)]
            windows = all_windows(token_rows)
        arrays = token_arrays(windows, names, self.tokenizer.dtype)
        if self._has_kinds:
            kinds_of = kinds_with_repeats if self._learns_windows else TokenRow.edited_kinds
            arrays[names.kinds] = joined(windows, kinds_of, np.uint8)
        for feature in self._features:
            arrays |= feature.encode(token_rows)
        if self._images:
            arrays[names.key] = self._images.row_keys(token_rows, arrays[names.key])
        if self.context:
            context_arrays, context_keys = self.context.encode(windows, state)
            arrays |= context_arrays | {names.key: hash_with(arrays[names.key], context_keys)}
        if self.choices:
            arrays[names.gold] = self.choices.encode(windows, golds)
        return arrays

    def _with_refs(
        self, arrays: dict[str, Array], new: NewRows, seen: Deduplicator, windows: _Counts, row_counts: _Counts | None
    ) -> FieldArrays:
        """Remember the new rows, and add the arrays that lead from each item to its stored rows.

        `windows` counts those of each new row. `row_counts` counts each item's rows, if a chat is split into its turns.
        """
        names, has_windows = self.names, self.renderer.has_windows
        new_keys = ContentKeys(arrays[names.key], ragged_in(arrays, names.cuts).lengths > 0)
        seen.extend(*(new_keys.folded(offsets_of(windows)) if has_windows else new_keys), new.faults, new.notes)
        keys = ContentKeys(seen.keys[new.refs], seen.cut[new.refs])
        if has_windows:
            refs = seen.windows_of(new.refs, windows)
        elif row_counts is not None:
            refs = Ragged.from_lengths(new.refs, row_counts)
            keys = keys.folded(refs.offsets)
        else:
            return FieldArrays(arrays | {names.ref: new.refs}, keys)
        by_record = {names.ref: refs.values, names.row_bounds: refs.offsets, names.record_key: keys.keys}
        return FieldArrays(arrays | by_record, keys)

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        own = self.lay_out_ids(rows, batch, out)
        for feature in self._features:
            feature.lay_out(own, batch, out[self.name])
        if self.context:
            self.context.lay_out(own.stored, own.layout, batch, out)
        if self.choices:
            golds = batch.arrays[self.names.gold][own.stored]
            out["choices"] = self.choices.lay_out(golds, own.layout, filler=batch.filler)

    def sequences(self, arrays: Arrays, stored: Array) -> Sequences:
        by_ids = super().sequences(arrays, stored)
        return replace(by_ids, ids=arrays[self.names.ids_by_image]) if self._images else by_ids

    @property
    def tells_equal_tokens_apart(self) -> bool:
        return not self._images and super().tells_equal_tokens_apart  # a processor's types follow from the ids

    @property
    def sharing(self) -> Sharing:
        if self.context:
            return "nothing"  # the model gets such rows as embeddings
        is_encoder = len(self.tokenizer.special_tokens["single"].ids[-1]) > 0  # it ends each text with a special token
        return "rows" if is_encoder else "prefixes"

    def label_finder(self, arrays: Arrays) -> Callable[[Array | slice], Array] | None:
        labels = next((feature for feature in self._features if isinstance(feature, Labels | Masker)), None)
        return partial(labels.are_labels, arrays) if labels else None

    def images(self, arrays: Arrays, rows: Array) -> list[list[StoredImage]]:
        if not self._images:
            return super().images(arrays, rows)
        return images_in(arrays, self.names.images, self.stored_rows(arrays, rows))

    def subjects(self, arrays: Arrays, rows: Array) -> dict[str, Array]:
        if not self._images:
            return {}
        own = rows_of_records(arrays, self.row_bounds, rows)
        keys = first_image_keys(arrays, self.names.images, self.stored_rows(arrays, own.values))
        return dict.fromkeys(self.subject_names, first_subjects(Ragged(keys, own.offsets)))

    def token_kinds(self, arrays: Arrays, indices: Array, texts: Sequence[str]) -> Array:
        if self._has_kinds:
            kinds = arrays[self.names.kinds].take(indices) % REPEATED
            return np.where(kinds == Kind.SUPERVISED, Kind.CONTENT, kinds)
        kinds = infer_kinds(self.tokenizer, arrays[self.names.ids].take(indices))
        return np.where(self.renderer.are_template_tokens(texts), Kind.TEMPLATE, kinds)

    def are_blank(self, arrays: Arrays, stored: Array) -> Array:
        if not self._has_kinds:
            blanks, _ = encode_texts(self.renderer.blank_rows(), EncodeOptions(self.tokenizer))
            blank_keys = row_keys(Ragged.from_lists(token_row.edited_ids().tolist() for token_row in blanks))
            return np.isin(arrays[self.names.key].take(stored), blank_keys)

        def are_content(indices: Array) -> Array:
            return np.isin(arrays[self.names.kinds].take(indices) % REPEATED, (Kind.CONTENT, Kind.PLACEHOLDER))

        counts = count_in_ranges(are_content, *starts_and_lengths(arrays[self.names.offsets], stored))
        return (counts == 0) & counts.any()  # if no row has any, the template has only an answer


def kinds_with_repeats(window: TokenRow) -> Array:
    """Mark the tokens that another window learns, so that each is learnt once."""
    kinds = window.edited_kinds()
    for positions in window.not_owned():
        kinds[positions] += REPEATED
    return kinds


def skip_blank_documents(items: Items, columns: dict[str, list[Any]]) -> None:
    for item, texts in enumerate(zip(*columns.values(), strict=True)):
        if all(isinstance(text, str) and (not text or text.isspace()) for text in texts):
            items.fail(item, Blank("blank", next(iter(columns)), "it has nothing to learn", "Leave it out"))


def _check_options(field: RenderedStream, where: Placement, *, has_labels: bool) -> None:
    slots = field.slots.values()
    if sum(bool(slot.chunks) for slot in slots) > 1 or sum(bool(slot.choices) for slot in slots) > 1:
        raise SpecError(f"{where.name!r} may have one slot with chunks and one with choices.")
    if field.share_cut and not where.in_group:
        raise SpecError(f"share_cut is for the members of a group, and {where.name!r} is in none.")
    if field.shift and not has_labels:
        raise SpecError(f"shift moves the labels, and {where.name!r} has none. Supervise it, or one of its slots.")
