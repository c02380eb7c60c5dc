"""What a stream of text may have besides its ids: labels, type ids, and offsets into the text."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from plait._core.arrays import Arrays
from plait._core.padding import IGNORED
from plait._core.ragged import Array
from plait._encoding.fields.node import BatchContext
from plait._encoding.fields.streams.names import StreamArrayNames
from plait._encoding.fields.streams.stream import StreamRows, ignore_false_targets
from plait._encoding.fields.streams.token_rows import all_windows, for_each, joined, joined_windows
from plait._encoding.text.rendered import Kind
from plait._encoding.text.token_row import TokenRow
from plait._encoding.text.tokenizer import SpecialTokens
from plait._encoding.text.words import slot_tokens

NO_WORD = -1


class Feature(ABC):
    """Something that a stream stores for its tokens, and adds to its dict in the batch.

    Attributes:
        inputs, extras: The keys that it adds: those for the model, and the others.
        token_arrays: Its stored arrays with an entry for each token.
    """

    inputs: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    token_arrays: tuple[str, ...] = ()

    def encode(self, token_rows: Sequence[TokenRow | None]) -> dict[str, Array]:
        """Return the arrays to store for some new rows. A faulty row is None."""
        return {}

    @abstractmethod
    def lay_out(self, rows: StreamRows, batch: BatchContext, stream: dict[str, Any]) -> None: ...


class Labels(Feature):
    """Makes `labels` from the stored ids and kinds, when a batch is laid out. The labels themselves are not stored.

    The targets are the answers' tokens or, with `learns_all`, all but placeholders. A `REPEATED` token is no target.
    `has_kinds` says whether the store holds each token's `Kind`. Without kinds, every token is a target.
    """

    def __init__(self, names: StreamArrayNames, *, shift: int, learns_all: bool, has_kinds: bool) -> None:
        self._names, self._shift, self._learns_all, self._has_kinds = names, shift, learns_all, has_kinds
        self.inputs = ("shift_labels" if shift else "labels",)

    def are_labels(self, arrays: Arrays, indices: Array | slice) -> Array:
        """Say which of the stored tokens at these indices are targets."""
        if not self._has_kinds:
            return np.ones_like(arrays[self._names.ids][indices], np.bool_)
        return ~self._are_ignored(arrays[self._names.kinds][indices])

    def lay_out(self, rows: StreamRows, batch: BatchContext, stream: dict[str, Any]) -> None:
        starts = rows.starts + self._shift
        labels = rows.layout.fill(batch.arrays[self._names.ids], starts, IGNORED)
        if self._has_kinds:
            kinds = rows.layout.fill(batch.arrays[self._names.kinds], starts, 0, np.uint8)
            np.copyto(labels, IGNORED, where=self._are_ignored(kinds))
        ignore_false_targets(labels, rows.layout, filler=batch.filler, shifted=bool(self._shift))
        stream[self.inputs[0]] = labels

    def _are_ignored(self, kinds: Array) -> Array:
        # A kind with `REPEATED` added is above `PLACEHOLDER`, so both tests leave it out.
        return kinds >= Kind.PLACEHOLDER.value if self._learns_all else kinds != Kind.SUPERVISED.value


class TypeIds(Feature):
    """`token_type_ids`, stored in the cheapest form that the tokenizer allows.

    With one segment they are zeros, and nothing is stored. Where they are zeros and then ones, the position of the
    first one is stored. Otherwise each token's is.
    """

    inputs = ("token_type_ids",)

    def __init__(self, names: StreamArrayNames, special_tokens: Sequence[SpecialTokens]) -> None:
        self._names = names
        self._for_each_token = not all(each.has_plain_types for each in special_tokens)
        self._has_two_segments = any(len(each.ids) > 2 for each in special_tokens)
        self.token_arrays = (names.types,)

    def encode(self, token_rows: Sequence[TokenRow | None]) -> dict[str, Array]:
        windows = all_windows(token_rows)
        if self._for_each_token:
            return {self._names.types: joined(windows, TokenRow.edited_types, np.uint8)}
        if self._has_two_segments:
            return {self._names.split: for_each(windows, _start_of_second_segment)}
        return {}

    def lay_out(self, rows: StreamRows, batch: BatchContext, stream: dict[str, Any]) -> None:
        if self._for_each_token:
            type_ids = rows.layout.fill(batch.arrays[self._names.types], rows.starts, 0)
        elif self._has_two_segments:
            first_ones = batch.arrays[self._names.split].take(rows.stored)
            # A shifted row is laid out a token shorter than it is stored.
            type_ids = rows.layout.ones_from(np.minimum(first_ones, rows.layout.lengths))
        else:
            type_ids = rows.layout.ones_from(None)
        stream["token_type_ids"] = type_ids


def _start_of_second_segment(token_row: TokenRow) -> int:
    return token_row.moved(token_row.segment_starts[1]) if len(token_row.segment_starts) > 1 else len(token_row)


class TokenOffsets(Feature):
    """`offsets` and `word_ids`: a token's characters and word in the text of one of `slots`, or else (0, 0) and -1."""

    extras = ("offsets", "word_ids")

    def __init__(self, names: StreamArrayNames, slots: Collection[str]) -> None:
        self._names, self._slots = names, slots
        self.token_arrays = (names.starts, names.ends, names.words)

    def encode(self, token_rows: Sequence[TokenRow | None]) -> dict[str, Array]:
        tables = [None if token_row is None else self._table(token_row) for token_row in token_rows]
        arrays = {}
        for line, (name, fill) in enumerate(zip(self.token_arrays, (0, 0, NO_WORD), strict=True)):
            values = [None if table is None else table[line] for table in tables]
            arrays[name] = joined_windows(token_rows, values, fill, np.int32)
        return arrays

    def _table(self, token_row: TokenRow) -> Array:
        """Return the start, the end and the word of each token of an uncut row, as three lines."""
        table = np.zeros((3, len(token_row.ids)), np.int32)
        table[2] = NO_WORD
        for span in token_row.tokenized.rendered.spans:
            if span.name in self._slots:
                tokens = slot_tokens(token_row, span)
                table[:, tokens.positions] = tokens.starts, tokens.ends, tokens.words
        return table

    def lay_out(self, rows: StreamRows, batch: BatchContext, stream: dict[str, Any]) -> None:
        names, arrays = self._names, batch.arrays
        bounds = [rows.layout.fill(arrays[name], rows.starts, 0) for name in (names.starts, names.ends)]
        stream["offsets"] = np.stack(bounds, -1)
        stream["word_ids"] = rows.layout.fill(arrays[names.words], rows.starts, NO_WORD)
