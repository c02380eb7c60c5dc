"""All sequences end to end, in one row or in several of one width, in the form that transformers takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.chain import ChainedArray
from plait._core.errors import SpecError
from plait._core.padding import padded_width, row_starts
from plait._core.ragged import Array, offsets_of, owners, ranges

BFLOAT16 = "bfloat16"
"""NumPy has no such type, so its bits travel in a record of this one field."""

_HIDDEN: dict[str, Array] = {
    "float32": np.array(np.finfo(np.float32).min),
    "float16": np.array(np.finfo(np.float16).min),
    BFLOAT16: np.array(0xFF7F, np.uint16).view([(BFLOAT16, np.int16)]),
}


@suggests_options
@dataclass(frozen=True, kw_only=True)
class Packed:
    """The packed layout with options; `layout="packed"` is `Packed()`.

    Args:
        mask: Add an additive [rows, 1, T, T] `attention_mask`, for models that position ids do not keep apart.
        window: Make that a mapping of a full mask and a sliding one, in which a token sees this far to each side.
        max_rows: Hold at most this many sequences, and give `cu_seq_lens_*` one size. With `width`, no shape varies.
        mask_dtype: The mask's, which must be the model's.
        rows: Give every batch this many rows, of the stream's `width` or else its `max_length`. By default one.
    """

    mask: Literal["causal", "full"] | None = None
    window: int | None = None
    max_rows: int | None = None
    mask_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    rows: int | None = None

    def __post_init__(self) -> None:
        require_one_of("mask", self.mask, (None, "causal", "full"))
        require_count("window", self.window, optional=True)
        require_count("max_rows", self.max_rows, optional=True)
        require_count("rows", self.rows, optional=True)
        require_one_of("mask_dtype", self.mask_dtype, _HIDDEN)
        if (self.window or self.mask_dtype != "float32") and not self.mask:
            option = "window" if self.window else "mask_dtype"
            raise SpecError(f"{option}= shapes the mask, so it needs mask='full' or mask='causal'.")


class PackedLayout:
    """Padding, where a width asks for it, is one more sequence at the end of a row, with `seq_idx` -1.

    Sequences keep their order, and one that does not fit its row starts the next. So any run of the sequences of a
    batch fits too, which lets a loader split batches. A *cell* is a place in the rows, counted through all of them.
    """

    follows_other_tokens = True

    def __init__(
        self, lengths: Array, options: Packed, multiple: int | None, width: int | None, first_position: int
    ) -> None:
        self.lengths, self._options, self._first_position = lengths, options, first_position
        self._fixed, offsets = width is not None, offsets_of(lengths)
        self._rows, self._width = options.rows or 1, width or padded_width(offsets[-1:], multiple)
        firsts = self._first_sequences(offsets)
        if firsts[-1] < len(lengths) or len(lengths) > (options.max_rows or len(lengths)):
            rows = f"{options.rows} packed rows" if options.rows else "a packed row"
            raise SpecError(
                f"{len(lengths)} sequences of {offsets[-1]} tokens do not fit {rows} of width={width} and "
                f"max_rows={options.max_rows}. Raise those, or batch by max_tokens."
            )
        self._positions = ranges(0, lengths)
        self._sequences_by_row, self._filled = np.diff(firsts), np.diff(offsets[firsts])
        padding_before = offsets_of(self._width - self._filled)[:-1]
        self._starts = offsets[:-1] + padding_before.repeat(self._sequences_by_row)

    def _first_sequences(self, offsets: Array) -> Array:
        """Return the number of each row's first sequence, and last the number of those that fit."""
        count = len(self.lengths)
        if count <= self._rows and self.lengths.max(initial=0) <= self._width:
            # A row for each, so that an output with an entry for each row is never taken for another record's.
            return np.minimum(np.arange(self._rows + 1), count)
        return row_starts(offsets, np.zeros(1, np.int64), self._width, self._rows)[:, 0]

    def fill(self, values: Array, starts: Array, padding: float, dtype: Any = np.int64) -> Array:
        if len(values.shape) > 1:  # a vector for each token
            return self._in_rows(values[starts.repeat(self.lengths) + self._positions], padding, dtype)
        if isinstance(values, ChainedArray):
            return self._in_rows(values.take_rows(starts, self.lengths, self._positions), padding, dtype)
        return self._in_rows(values.take(starts.repeat(self.lengths) + self._positions), padding, dtype)

    def ones_from(self, positions: Array | None) -> Array:
        if positions is None:
            return np.zeros((self._rows, self._width), np.int64)
        return self._in_rows(self._positions >= positions.repeat(self.lengths), 0)

    def locate(self, sequences: Array, positions: Array) -> tuple[Array, Array]:
        rows = owners(self._sequences_by_row)[sequences]
        return rows, self._starts[sequences] - rows * self._width + positions

    def structure(self) -> dict[str, Any]:
        tails, longest = self._width - self._filled, padded_width(self.lengths)
        position_ids = self._in_rows(self._positions, 0)
        for row in tails.nonzero()[0].tolist():
            # A tail counts up like a real sequence, but starts again rather than pass the model's last position.
            position_ids[row, self._filled[row] :] = np.arange(tails[row]) % max(longest, 1)
        position_ids += self._first_position
        sequences, bounds = self._in_rows(owners(self.lengths), -1, np.int32), self._bounds(tails)
        longest = self._width if self._fixed else max(longest, int(tails.max()))
        keys = {
            "position_ids": position_ids,
            "seq_idx": sequences,
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds.copy(),
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # with a cache, transformers does not look for packed sequences
        }
        return keys | {"attention_mask": self._mask(sequences)} if self._options.mask else keys

    def _bounds(self, tails: Array) -> Array:
        """Return the first cell of each sequence and each tail, then the number of cells, repeated to a fixed size."""
        padded_rows = tails.nonzero()[0]
        starts = np.sort(np.concatenate([self._starts, padded_rows * self._width + self._filled[padded_rows]]))
        size = self._options.max_rows + self._rows if self._options.max_rows else len(starts)
        return np.concatenate([starts, np.full(size + 1 - len(starts), self._rows * self._width)]).astype(np.int32)

    def _in_rows(self, values: Array, padding: float, dtype: Any = np.int64) -> Array:
        """Lay out a value for each token."""
        rows, start = np.empty((self._rows, self._width, *values.shape[1:]), dtype), 0
        for row, filled in zip(rows, self._filled.tolist(), strict=True):
            row[:filled], row[filled:] = values[start : start + filled], padding
            start += filled
        return rows

    def _mask(self, sequences: Array) -> Array | dict[str, Array]:
        sees, window = sequences[:, :, None] == sequences[:, None], self._options.window
        if self._options.mask == "causal":
            sees = np.tril(sees)
        if window is None:
            return self._additive(sees)
        return {
            "full_attention": self._additive(sees),
            "sliding_attention": self._additive(np.tril(np.triu(sees, -window), window)),
        }

    def _additive(self, sees: Array) -> Array:
        hidden = _HIDDEN[self._options.mask_dtype]
        return np.where(sees, np.zeros_like(hidden), hidden)[:, None]
