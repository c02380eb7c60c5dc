"""Megatron's indexed dataset: a `.bin` of token ids, and an `.idx` that divides it into sequences and documents.

After its header, the index has each sequence's length as int32, then each sequence's first byte as int64, then each
document's first sequence as int64, and last the number of sequences.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from plait._core.errors import RecordError
from plait._core.ragged import Array, Ragged, offsets_of
from plait._input.reading.files.ranges import RangedFile
from plait._input.reading.formats.tokens.arrays import INCOMPLETE, TokenArray
from plait._input.reading.formats.tokens.documents import Documents
from plait._input.token_documents import Vocabulary

_HEADER = struct.Struct("<9sQBQQ")  # a magic text, the version, the type's code, and two counts
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_DOCUMENTS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class _Index:
    """An index file with so many `sequences`, and so many `bounds` of documents."""

    file: RangedFile
    sequences: int
    bounds: int

    @property
    def lists_documents(self) -> bool:
        """A writer that never ended a document leaves only the first bound. Each sequence is then one."""
        return self.bounds > 1

    @property
    def documents(self) -> int:
        return self.bounds - 1 if self.lists_documents else self.sequences

    def lengths(self, start: int, stop: int) -> Array:
        return self._read(0, np.dtype("<i4"), start, stop)

    def first_bytes(self, start: int, stop: int) -> Array:
        return self._read(4 * self.sequences, np.dtype("<i8"), start, stop)

    def first_sequences(self, start: int, stop: int) -> Array:
        if not self.lists_documents:
            return np.arange(start, stop)
        return self._read(12 * self.sequences, np.dtype("<i8"), start, stop)

    def damaged(self, problem: str) -> RecordError:
        return RecordError(self.file.name, None, problem, f"{INCOMPLETE}, or build the index again")

    def _read(self, offset: int, dtype: np.dtype[np.integer], start: int, stop: int) -> Array:
        offset += _HEADER.size
        return np.frombuffer(
            self.file.read_range(offset + start * dtype.itemsize, offset + stop * dtype.itemsize), dtype
        )


@dataclass(frozen=True)
class MegatronTokens:
    """Sections have equally many documents. The sequences of a document, such as its sentences, are joined."""

    array: TokenArray
    index: _Index
    vocabulary: Vocabulary

    @classmethod
    def of(cls, data: RangedFile, index_file: RangedFile, vocabulary: Vocabulary) -> MegatronTokens:
        header = index_file.read_range(0, _HEADER.size).ljust(_HEADER.size, b"\xff")
        magic, version, code, sequences, bounds = _HEADER.unpack(header)
        if magic != _MAGIC or version != 1 or code not in _TYPES:
            cure = f"Write it with Megatron's IndexedDatasetBuilder, or move it away if {data.name} is a flat array"
            raise RecordError(index_file.name, None, "this is not an index of Megatron's, version 1", cure)
        index = _Index(index_file, sequences, bounds)
        size = _HEADER.size + 12 * sequences + 8 * bounds
        if sequences and index_file.size == size + sequences:
            problem = "this index is of a multimodal dataset, whose sequences need not be text"
            raise RecordError(index_file.name, None, problem, "Write the text's tokens as a dataset of their own")
        if index_file.size != size:
            raise index.damaged(f"its header needs {size:,} bytes, but it has {index_file.size:,}")
        [first], [last] = index.first_sequences(0, 1), index.first_sequences(index.documents, index.documents + 1)
        if (first, last) != (0, sequences):
            raise index.damaged(f"its documents hold the sequences from {first:,} to {last:,}, not all {sequences:,}")

        dtype, count = np.dtype(_TYPES[code]), 0
        if sequences:
            [start], [length] = index.first_bytes(sequences - 1, sequences), index.lengths(sequences - 1, sequences)
            count = int(start) // dtype.itemsize + int(length)
        return cls(TokenArray.checked(data, dtype, 0, count, vocabulary), index, vocabulary)

    def section(self, section: int, sections: int, most_bytes: int) -> Iterator[Documents]:
        start, stop = self.index.documents * section // sections, self.index.documents * (section + 1) // sections
        for first in range(start, stop, _DOCUMENTS_AT_ONCE):
            offsets = self._offsets(first, min(first + _DOCUMENTS_AT_ONCE, stop))
            tokens = int(offsets[-1] - offsets[0])
            count = max(1, round(tokens * self.array.dtype.itemsize / most_bytes))
            cuts = offsets.searchsorted(offsets[0] + tokens * np.arange(count) // count)
            for low, high in pairwise(np.unique(np.append(cuts, len(offsets) - 1)).tolist()):
                values = self.array.read(int(offsets[low]), int(offsets[high]))
                ids, numbers = Ragged(values, offsets[low : high + 1] - offsets[low]), first + np.arange(low, high)
                yield Documents(self.array.file.name, self.vocabulary, ids, "document", numbers)

    def _offsets(self, start: int, stop: int) -> Array:
        """Return the first token of each of these documents, and the end of the last."""
        index, itemsize = self.index, self.array.dtype.itemsize
        bounds = index.first_sequences(start, stop + 1)
        first, end = int(bounds[0]), int(bounds[-1])
        if first < 0 or end > index.sequences or (np.diff(bounds) < 0).any():
            raise index.damaged(f"the documents from {start:,} on do not list their sequences in order")
        lengths = index.lengths(first, end)
        # The next sequence's start is checked too, so that no token between two sections can be lost.
        first_bytes = index.first_bytes(first, min(end + 1, index.sequences))
        if end == index.sequences:
            first_bytes = np.append(first_bytes, self.array.file.size)
        offsets = offsets_of(lengths) + (first_bytes[0] // itemsize if first else 0)
        is_inside = offsets[0] >= 0 and offsets[-1] <= self.array.count
        if not is_inside or (lengths < 0).any() or (offsets * itemsize != first_bytes).any():
            raise index.damaged(f"the sequences from {first:,} on do not lie end to end in {self.array.file.name}")
        return offsets[bounds - first]
