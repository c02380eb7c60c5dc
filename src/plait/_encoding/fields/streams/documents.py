"""The stream of pre-training, which needs only its documents' ids, and so encodes a chunk column by column."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
import xxhash

from plait._core.arrays import ragged_arrays
from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.deduplicator import Deduplicator
from plait._encoding.fields.items import Items, SomeItems
from plait._encoding.fields.node import EncodeState, FieldArrays, Node, Placement
from plait._encoding.fields.reading import read_texts
from plait._encoding.fields.streams.names import cuts_table
from plait._encoding.fields.streams.rendered import RenderedNode, kinds_with_repeats, skip_blank_documents
from plait._encoding.fields.streams.renderer import RenderedStream, Renderer, Unrendered
from plait._encoding.fields.streams.token_rows import all_windows, for_each, joined, windows_of
from plait._encoding.fields.streams.unique_rows import NewRows, digest_of_text
from plait._encoding.text.backend import Backend, backend_of
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.template import Column, Template
from plait._encoding.text.token_row import NO_IDS, TokenRow
from plait._encoding.text.windows import Windows, WindowShape
from plait._input.token_documents import TOKENS_COLUMN, TokenDocument, Vocabulary

_Document = str | TokenDocument


def window_shape(template: Template, renderer: Renderer, where: Placement, limit: int) -> WindowShape | None:
    """Return the shape of a stream's windows if they hold one column's ids and special tokens alone, or else None."""
    match template.segments:
        case [[Column(slot=slot), *rest]] if all(isinstance(element, np.ndarray) for element in rest):
            inserted = [int(element[0]) for element in rest if isinstance(element, np.ndarray)]
        case _:
            return None
    special = template.special_tokens[0]
    is_plain_slot = slot.cut == "window" and not (slot.supervise or slot.continues or slot.suffix)
    stores_types = renderer.tokenizer.traits.takes_types and not special.has_plain_types
    needs_more = where.requests or renderer.offset_slots is not None or renderer.also_reads or stores_types
    if not (renderer.learns_all and is_plain_slot) or needs_more:
        return None
    before, after = special.ids
    room, overlap = limit - special.size - len(inserted), slot.overlap + 1  # a row's first token is no target
    return WindowShape(before, [*inserted, *after], room, overlap) if room > overlap else None


class DocumentNode(RenderedNode):
    """Takes texts, or documents from token files. A text that names a control token, or is faulty, goes row by row."""

    def __init__(
        self,
        field: RenderedStream,
        where: Placement,
        renderer: Renderer,
        shape: WindowShape,
        render: Callable[[dict[str, str]], RenderedText],
    ) -> None:
        super().__init__(field, where, renderer)
        self._shape, self._render = shape, render
        [self._column] = renderer.slots

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        documents, seen = self._read(items), state.deduplicator(self.path)
        identities = list(map(_identity, documents))
        new = NewRows(*seen.assign(identities, len(documents)))
        is_unicode = [identities[item] is not None for item in new.firsts]
        windows = self._windows([documents[item] for item in new.firsts], is_unicode, new, fast=state.fast)

        names, no_cuts = self.names, Ragged(cuts_table([]), np.zeros(len(windows.ids) + 1, np.int64))
        arrays = {
            names.key: row_keys(windows.ids),
            **ragged_arrays(names.ids, Ragged(windows.ids.values.astype(self.tokenizer.dtype), windows.ids.offsets)),
            **ragged_arrays(names.cuts, no_cuts),
            names.kinds: windows.kinds,
        }
        encoded = self._with_refs(arrays, new, seen, windows.counts, None)
        new.report(seen, items)
        if self.where.main and not self.where.inference:
            values = zip(items.column(self._column), documents, strict=True)
            read = [document if type(value) is TokenDocument else value for value, document in values]
            skip_blank_documents(items, {self._column: read})
        return encoded

    def _read(self, items: Items) -> list[_Document]:
        documents = items.column(self._column)
        as_text = [item for item, value in enumerate(documents) if type(value) is not TokenDocument]
        if len(as_text) < len(documents):
            backend = backend_of(self.tokenizer)
            documents = [self._or_text(each, backend) if type(each) is TokenDocument else each for each in documents]
        texts = read_texts(SomeItems(items, as_text), self._column, optional=self.reads[self._column])
        for item, text in zip(as_text, texts, strict=True):
            documents[item] = text
        return documents

    def _or_text(self, document: TokenDocument, backend: Backend) -> _Document:
        """Decode a document that has nothing to learn, so that it is skipped as its text would be."""
        ids = document.ids
        if not len(ids) or len(ids) + self._shape.special_count <= self.shift:
            return ""
        if _may_be_space(backend, ids.item(0)) and _may_be_space(backend, ids.item(-1)):
            text = backend.decode(ids.tolist())
            if not text.strip():
                return text
        return document

    def _windows(self, documents: list[_Document], is_unicode: list[bool], new: NewRows, *, fast: bool) -> Windows:
        """Return the windows of the new documents, and give `new` their faults and notes."""
        backend = backend_of(self.tokenizer)
        is_text = np.array([type(document) is str for document in documents], np.bool_)
        texts = [each if type(each) is str and is_ok else "" for each, is_ok in zip(documents, is_unicode, strict=True)]
        ids = backend.encode(texts, fast=fast) if is_text.any() else Ragged.from_lengths(NO_IDS, [0] * len(texts))
        is_odd = is_text & ((ids.lengths <= self.shift) | (backend.count_controls(ids) > 0))
        if not is_text.all():
            rows = [each.ids if type(each) is TokenDocument else ids[row] for row, each in enumerate(documents)]
            ids = Ragged.from_lengths(np.concatenate(rows), list(map(len, rows)))
        windows = self._shape.windows(ids)
        if not is_odd.any():
            return windows
        odd, order = np.flatnonzero(is_odd).tolist(), np.arange(len(documents))
        order[odd] = len(documents) + np.arange(len(odd))
        by_row = self._row_by_row({number: str(documents[number]) for number in odd}, new, fast=fast)
        return Windows.concatenate([windows, by_row]).take(order)

    def _row_by_row(self, texts: dict[int, str], new: NewRows, *, fast: bool) -> Windows:
        numbers, values = list(texts), list(texts.values())
        unrendered = Unrendered(values, lambda row: self._render({self._column: values[row]}))
        own = NewRows.render(unrendered, Deduplicator(), merge=False)
        own.tokenize(self._encode_options, partial(self._fault_of, []), reserved=None, siblings=None, fast=fast)
        new.faults = {numbers[row]: fault for row, fault in own.faults.items()}
        new.notes = {numbers[row]: notes for row, notes in own.notes.items()}
        windows = all_windows(own.token_rows)
        ids = Ragged.from_lengths(joined(windows, TokenRow.edited_ids, np.uint32), for_each(windows, len))
        counts: Array = np.array([len(windows_of(token_row)) for token_row in own.token_rows])
        return Windows(ids, joined(windows, kinds_with_repeats, np.uint8), counts)


def vocabulary_of(nodes: Sequence[Node]) -> Vocabulary | None:
    """Return what the reader of token files must know, or None if the nodes need their documents as text."""
    readers = [node for node in nodes if TOKENS_COLUMN in node.reads]
    if len(readers) != 1 or not isinstance(readers[0], DocumentNode):
        return None
    tokenizer = readers[0].tokenizer
    traits, (before, after) = tokenizer.traits, tokenizer.special_tokens["single"].ids
    separators = {*before, *after, *({traits.pad_id} & set(traits.controls.values()))}
    if traits.eos_id is not None:
        separators.add(traits.eos_id)
    others = {id: name for name, id in traits.controls.items() if id not in separators}
    return Vocabulary(traits.size, traits.eos_id, tuple(sorted(separators)), others)


def _identity(document: _Document) -> bytes | None:
    if isinstance(document, str):
        return digest_of_text(document)
    return xxhash.xxh3_128_digest(document.ids.data, seed=1)  # the seed keeps it from equalling a text's


@lru_cache(maxsize=1 << 16)
def _may_be_space(backend: Backend, id: int) -> bool:
    """Say whether a token is white space, or bytes that may be part of some."""
    return not backend.decode([id]).replace("\ufffd", "").strip()
