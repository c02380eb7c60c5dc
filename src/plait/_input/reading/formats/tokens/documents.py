"""Some documents of a token file: checked, freed of their separators, and turned into records."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from plait._core.errors import Origin, RecordError, show
from plait._core.hashing import array_fingerprint, fingerprint, row_keys
from plait._core.ragged import Array, Ragged
from plait._input.reading.formats.tokens.arrays import WRONG_TOKENIZER
from plait._input.reading.slices import Chunk, Piece, RecordOrFault
from plait._input.token_documents import TOKENS_COLUMN, TokenDocument, Vocabulary


@dataclass(frozen=True)
class Documents:
    """Consecutive documents, as their file holds them.

    Attributes:
        ids: The ids of each, in the file's type, with any separators.
        unit, numbers: Where each stands in the file.
    """

    name: str
    vocabulary: Vocabulary
    ids: Ragged
    unit: str
    numbers: Array

    @property
    def digest(self) -> str:
        content = row_keys(Ragged.from_lengths(self.ids.flat, [len(self.ids.flat)]))
        return fingerprint(self.ids.values.dtype.str, array_fingerprint(content, self.ids.lengths, self.numbers))

    def runs(self, most: int) -> Iterator[Documents]:
        for start in range(0, len(self.ids), most):
            ids = self.ids.between(start, start + most)
            own = Ragged.from_lengths(ids.flat, ids.lengths)
            yield replace(self, ids=own, numbers=self.numbers[start : start + most])

    def piece(self, digest: str = "") -> Piece:
        return Piece(self._chunks, digest, len(self.ids), self.ids.flat.nbytes, self.ids.flat.nbytes, carried=True)

    def _chunks(self) -> list[Chunk]:
        ids = self._checked_ids()
        starts, stops = self._without_separators(ids)
        self._refuse_another_end_token(ids, starts, stops)
        bounds = zip(starts.tolist(), stops.tolist(), strict=True)
        records: list[RecordOrFault] = [{TOKENS_COLUMN: TokenDocument(ids[start:stop])} for start, stop in bounds]
        return [Chunk(records, [Origin(self.name, self.unit, number) for number in self.numbers.tolist()])]

    def _checked_ids(self) -> Array:
        """Return the ids as uint32. One outside the vocabulary puts the whole file in doubt, and is never skipped."""
        values, size = self.ids.values, self.vocabulary.size
        is_id = (values >= 0) & (values < size)
        if values.dtype.kind == "f":
            is_id &= values == np.floor(values)
        if not is_id.all():
            index = int(is_id.argmin())
            number = self.numbers[self.ids.offsets.searchsorted(index, "right") - 1]
            problem = f"read as {values.dtype.name}, it has the id {values[index]}, but the tokenizer has {size:,} ids"
            raise RecordError(str(Origin(self.name, self.unit, int(number))), None, problem, WRONG_TOKENIZER)
        return values.astype(np.uint32)

    def _without_separators(self, ids: Array) -> tuple[Array, Array]:
        """Return the documents' bounds without the separators at their ends, which the stream adds itself."""
        marks = np.flatnonzero(are_separators(ids, self.vocabulary))
        starts, stops = self.ids.starts, self.ids.offsets[1:]
        if not len(marks):
            return starts, stops
        is_first = np.diff(marks, prepend=-2) > 1
        run_starts, run_stops = marks[is_first], marks[np.roll(is_first, -1)] + 1
        run = run_starts.searchsorted(starts, "right") - 1
        starts = np.where(run >= 0, np.clip(run_stops[run], starts, stops), starts)
        run = run_stops.searchsorted(stops).clip(max=len(run_stops) - 1)
        stops = np.where(run_stops[run] >= stops, np.clip(run_starts[run], starts, stops), stops)
        return starts, stops

    def _refuse_another_end_token(self, ids: Array, starts: Array, stops: Array) -> None:
        """Refuse documents that all end in one control token of another kind. They would get a second end token."""
        lasts = stops[starts < stops] - 1
        if len(lasts) < 2 or (ids[lasts] != ids[lasts[0]]).any():
            return
        token = self.vocabulary.other_controls.get(int(ids[lasts[0]]))
        if token and not (ids == self.vocabulary.end_id).any():
            raise another_end_token(self.name, token)


def are_separators(ids: Array, vocabulary: Vocabulary) -> Array:
    found = np.zeros(len(ids), np.bool_)
    for separator in vocabulary.separators:  # for so few, `isin` is slower
        found |= ids == separator
    return found


def another_end_token(name: str, token: str) -> RecordError:
    problem = f"its documents seem to end with {show(token)}, which is not the tokenizer's end token"
    return RecordError(name, None, problem, f"{WRONG_TOKENIZER}, or load this one with eos_token={show(token)}")
