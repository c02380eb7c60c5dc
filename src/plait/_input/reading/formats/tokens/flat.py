"""One run of token ids, in which separators such as the end token stand between the documents."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from plait._core.errors import Origin, RecordError, visible
from plait._core.ragged import Array, Ragged
from plait._input.limits import MAX_RECORD_BYTES
from plait._input.reading.formats.tokens.arrays import WRONG_TOKENIZER, TokenArray
from plait._input.reading.formats.tokens.documents import Documents, another_end_token, are_separators
from plait._input.token_documents import Vocabulary

_LOOK_AHEAD = 4096  # tokens past a range, within which its last document mostly ends


@dataclass(frozen=True)
class FlatTokens:
    """A document belongs to the range in which its first token lies, so any range can be read without the others."""

    array: TokenArray
    vocabulary: Vocabulary

    @classmethod
    def of(cls, array: TokenArray, head: bytes, vocabulary: Vocabulary) -> FlatTokens:
        """Refuse a file whose start has no separator, but another control token that looks like one."""
        ids = np.frombuffer(head, array.dtype, (len(head) - array.offset) // array.dtype.itemsize, array.offset)
        if not are_separators(ids, vocabulary).any():
            controls, counts = np.unique(ids[np.isin(ids, list(vocabulary.other_controls))], return_counts=True)
            if counts.max(initial=0) > 1:
                raise another_end_token(array.file.name, vocabulary.other_controls[int(controls[counts.argmax()])])
            if len(head) < array.file.size:  # it may be one long text, so it cannot be refused
                warnings.warn(
                    f"{visible(array.file.name)} has no end token in its first {len(ids):,} ids. Unless it starts with "
                    "so long a document, it was made with another tokenizer: plait.inspect shows its text.",
                    stacklevel=2,
                )
        return cls(array, vocabulary)

    def section(self, section: int, sections: int, most_bytes: int) -> Iterator[Documents]:
        start, stop = self.array.count * section // sections, self.array.count * (section + 1) // sections
        count = max(1, round((stop - start) * self.array.dtype.itemsize / most_bytes))
        for first, end in pairwise(start + (stop - start) * number // count for number in range(count + 1)):
            if documents := self._starting_between(first, end):
                yield documents

    def _starting_between(self, start: int, stop: int) -> Documents | None:
        origin = max(start - 1, 0)  # the token before tells whether a document starts at `start`
        ids = self.array.read(origin, stop + _LOOK_AHEAD)
        is_separator = are_separators(ids, self.vocabulary)
        is_start = ~is_separator
        is_start[1:] &= is_separator[:-1]
        starts = np.flatnonzero(is_start[start - origin : stop - origin]) + (start - origin)
        if not len(starts):
            return None
        last = self._document_at(origin + int(starts[-1]), ids[starts[-1] :])
        values = np.concatenate([ids[starts[0] : starts[-1]], last])
        documents = Ragged(values, np.append(starts - starts[0], len(values)))
        return Documents(self.array.file.name, self.vocabulary, documents, "token", origin + starts)

    def _document_at(self, start: int, ids: Array) -> Array:
        """Read on from the `ids` at `start` until the document ends, and return it with its first separator."""
        while not (is_separator := are_separators(ids, self.vocabulary)).any():
            if start + len(ids) == self.array.count:
                return ids
            if ids.nbytes > MAX_RECORD_BYTES:
                problem = f"no end token follows within {MAX_RECORD_BYTES >> 20} MB, which is the most for a document"
                cure = f"{WRONG_TOKENIZER}, or write its end token after each document"
                raise RecordError(str(Origin(self.array.file.name, "token", start)), None, problem, cure)
            ids = np.concatenate([ids, self.array.read(start + len(ids), start + 2 * len(ids) + _LOOK_AHEAD)])
        return ids[: is_separator.argmax() + 1]
