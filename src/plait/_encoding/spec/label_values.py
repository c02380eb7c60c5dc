"""Values with an entry for each label. They stay in their files, and a batch gathers only its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from plait._core.ragged import Array, offsets_of, ranges, starts_and_lengths
from plait._encoding.spec.added import AddedName

BFLOAT16 = np.dtype("V2")  # NumPy has no such type, so its two bytes are kept as they are
ABSENT = -1  # the count of a member that no batch had while the values were collected


class ValuePiece:
    """One mapped array of values. A subclass says how it is pickled."""

    def __init__(self, array: Array) -> None:
        self.array = array


@dataclass(frozen=True)
class LabelValues:
    """The values of one stream's labels, by *sequence*: one of a record's rows or, in a group, one of its candidates.

    Record `n` has the sequences from `offsets[n]` up to `offsets[n + 1]`. A view changes only these small arrays.

    Attributes:
        stream: The stream's name within its group, or within the spec.
        spans: For each sequence: the number of its piece, where its values start in that, and their count.
        lacks_firsts: Whether some sequence has no value for the label at its first token, which a pack leaves out.
    """

    stream: str
    pieces: Sequence[ValuePiece]
    spans: Array
    offsets: Array
    lacks_firsts: bool = False

    @classmethod
    def concatenate(cls, datasets: Sequence[LabelValues]) -> LabelValues:
        pieces_before = offsets_of([len(each.pieces) for each in datasets]).tolist()
        spans = [each.spans + np.array([before, 0, 0]) for each, before in zip(datasets, pieces_before, strict=False)]
        return cls(
            datasets[0].stream,
            [piece for each in datasets for piece in each.pieces],
            np.concatenate(spans),
            offsets_of(np.concatenate([np.diff(each.offsets) for each in datasets])),
            any(each.lacks_firsts for each in datasets),
        )

    def take(self, records: Array) -> LabelValues:
        starts, counts = starts_and_lengths(self.offsets, records)
        return replace(self, spans=self.spans[ranges(starts, counts)], offsets=offsets_of(counts))

    @property
    def counts(self) -> Array:
        return self.spans[:, 2]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one label's value."""
        return self.pieces[0].array.shape[1:]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return _common_dtype(piece.array.dtype for piece in self.pieces)

    def gather(self, sequences: Array, counts: Array) -> Array:
        """Return the last `counts` values of each of these sequences, end to end."""
        numbers, starts, held = self.spans[sequences].T
        indices = ranges(starts + held - counts, counts)
        values = np.empty((len(indices), *self.shape), self.dtype)
        for number in np.unique(numbers[counts > 0]).tolist():
            own = (numbers == number).repeat(counts)
            found = self.pieces[number].array[indices[own]]
            values[own] = found if found.dtype == self.dtype else widened(found)
        return values

    def lay_out(self, sequences: Array, is_label: Array, counts: Array) -> Array:
        """Return [rows, width, ...] with the values where `is_label`, and 0 elsewhere. `counts` is by sequence.

        Layouts differ only in whether a sequence's first token is a label, so values are matched from the end.
        """
        filled = np.clip(self.counts[sequences], 0, counts)
        places = np.flatnonzero(is_label)[ranges(offsets_of(counts)[1:] - filled, filled)]
        values = widened(self.gather(sequences, filled))
        laid_out = np.zeros((is_label.size, *self.shape), values.dtype)
        laid_out[places] = values
        return laid_out.reshape(*is_label.shape, *self.shape)


PerLabel = Mapping[AddedName, LabelValues]


def widened(values: Array) -> Array:
    """Turn bfloat16 into float32, which holds it exactly. Other types stay."""
    if values.dtype != BFLOAT16:
        return values
    return (values.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _common_dtype(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    found = set(dtypes)
    if len(found) == 1:
        return found.pop()
    found = {np.dtype(np.float32) if dtype == BFLOAT16 else dtype for dtype in found}
    floats = {dtype for dtype in found if dtype.kind == "f"}
    return np.result_type(*(floats or found))  # 1 beside 0.5 is no float64
