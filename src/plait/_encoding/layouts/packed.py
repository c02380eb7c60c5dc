"""All sequences end to end in one row, in the form that transformers takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.chain import ChainedArray
from plait._core.errors import SpecError
from plait._core.padding import padded_width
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
        mask: Add an additive [1, 1, T, T] `attention_mask`, for models that position ids alone do not keep apart.
        window: Make that a mapping of a full mask and a sliding one, in which a token sees this far to each side.
        max_rows: Hold at most this many sequences, and give `cu_seq_lens_*` one size. With `width`, no shape varies.
        mask_dtype: The mask's, which must be the model's.
    """

    mask: Literal["causal", "full"] | None = None
    window: int | None = None
    max_rows: int | None = None
    mask_dtype: Literal["float32", "float16", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        require_one_of("mask", self.mask, (None, "causal", "full"))
        require_count("window", self.window, optional=True)
        require_count("max_rows", self.max_rows, optional=True)
        require_one_of("mask_dtype", self.mask_dtype, _HIDDEN)
        if (self.window or self.mask_dtype != "float32") and not self.mask:
            option = "window" if self.window else "mask_dtype"
            raise SpecError(f"{option}= shapes the mask, so it needs mask='full' or mask='causal'.")


class PackedLayout:
    """Padding, where a width asks for it, is one more sequence at the end, with `seq_idx` -1."""

    follows_other_tokens = True

    def __init__(
        self, lengths: Array, options: Packed, multiple: int | None, width: int | None, first_position: int
    ) -> None:
        self.lengths, self._options, self._first_position = lengths, options, first_position
        self._fixed, self._offsets = width is not None, offsets_of(lengths)
        self._tokens = int(self._offsets[-1])
        self._width = width or padded_width(self._offsets[-1:], multiple)
        if self._tokens > self._width or len(lengths) > (options.max_rows or len(lengths)):
            raise SpecError(
                f"{len(lengths)} sequences of {self._tokens} tokens do not fit a packed row of width={width} and "
                f"max_rows={options.max_rows}. Raise those, or batch by max_tokens."
            )
        self._positions = ranges(0, lengths)

    def fill(self, values: Array, starts: Array, padding: float, dtype: Any = np.int64) -> Array:
        if len(values.shape) > 1:  # a vector for each token
            return self._row(values[starts.repeat(self.lengths) + self._positions], padding, dtype)
        if isinstance(values, ChainedArray):
            return self._row(values.take_rows(starts, self.lengths, self._positions), padding, dtype)
        return self._row(values.take(starts.repeat(self.lengths) + self._positions), padding, dtype)

    def ones_from(self, positions: Array | None) -> Array:
        return self._row(0 if positions is None else self._positions >= positions.repeat(self.lengths), 0)

    def locate(self, sequences: Array, positions: Array) -> tuple[Array, Array]:
        return np.zeros_like(sequences), self._offsets[sequences] + positions

    def structure(self) -> dict[str, Any]:
        tail, longest = self._width - self._tokens, padded_width(self.lengths)
        # The tail counts up like a real sequence, but starts again rather than pass the model's last position.
        position_ids = self._row(self._positions, np.arange(tail) % max(longest, 1)) + self._first_position
        extra = self._options.max_rows + 1 - len(self.lengths) if self._options.max_rows else int(tail > 0)
        bounds = np.concatenate([self._offsets, np.full(extra, self._width)]).astype(np.int32)
        sequences = self._row(owners(self.lengths), -1, np.int32)
        longest = self._width if self._fixed else max(longest, tail)
        keys = {
            "position_ids": position_ids,
            "seq_idx": sequences,
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds.copy(),
            "max_length_q": longest,
            "max_length_k": longest,
            "use_cache": False,  # with a cache, transformers does not look for packed sequences
        }
        return keys | {"attention_mask": self._mask(sequences[0])} if self._options.mask else keys

    def _row(self, values: Any, padding: Any, dtype: Any = np.int64) -> Array:
        row = np.empty((1, self._width, *np.shape(values)[1:]), dtype)
        row[0, : self._tokens], row[0, self._tokens :] = values, padding
        return row

    def _mask(self, sequences: Array) -> Array | dict[str, Array]:
        sees, window = sequences[:, None] == sequences, self._options.window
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
        return np.where(sees, np.zeros_like(hidden), hidden)[None, None]
