"""The steps between a reader and the spec: `map`, SQuAD's nesting, renaming and sentences, in this order."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice

from plait._core.notes import Note
from plait._input.reading.files.names import FORMATS
from plait._input.reading.files.opening import File
from plait._input.reading.formats.objects import mapped, serialized
from plait._input.reading.json_text import Entry, NotARecord
from plait._input.reading.reshaping.renaming import NameCheck, Renaming
from plait._input.reading.reshaping.sentences import SAMPLE_ROWS, by_sentence, has_word_rows
from plait._input.reading.reshaping.squad import by_question, questions
from plait._input.reading.slices import Located, Piece, records_in
from plait._input.reading.source import ReadRequest


class Reshaping:
    """One run of the steps over some records.

    Attributes:
        dropped: The number of records so far for which `map` gave nothing.
        name_check: Has seen the records so far, before they were renamed.
    """

    def __init__(self, request: ReadRequest) -> None:
        self._request = request
        self._map = request.source.map
        self._is_squad = request.by_spec.layout == "squad"
        self.renaming = Renaming.of(request.source)
        self.name_check = NameCheck(self.renaming or Renaming({}, ()))
        self.dropped = 0

    def unnested(self, piece: Piece) -> Piece:
        return by_question(piece) if self._is_squad else piece

    def piece(self, piece: Piece) -> Piece:
        """Return a piece that unnests and renames its records as it is read. That is all without `map` or sentences."""
        piece = self.unnested(piece)
        return self.renaming.piece(piece) if self.renaming else piece

    def records(self, records: Iterable[Located]) -> Iterator[Located]:
        """Map, unnest and rename each record."""
        for origin, record in self._mapped(records):
            if isinstance(record, Note) or not (self._is_squad or self.renaming):
                yield origin, record
                continue
            unnested = questions(origin, record) if self._is_squad else [(origin, record)]
            for where, each in unnested:
                self.name_check.see(each)
                yield where, self.renaming.record(each) if self.renaming else each

    def entries(self, records: Iterable[Located], *, from_arrow: bool, join_words: bool) -> Iterator[Entry]:
        """Run all steps, and yield each finished record as JSON text."""
        records = self.records(records)
        if join_words:
            records = by_sentence(records, self._request.by_spec)
        for origin, record in records:
            if isinstance(record, Note):
                yield origin, record
            else:
                yield origin, serialized(record, self._request.by_spec, from_arrow=from_arrow)

    def _mapped(self, records: Iterable[Located]) -> Iterator[Located]:
        for origin, record in records:
            if self._map is None or not isinstance(record, dict | NotARecord):
                yield origin, record
                continue
            dropped = True
            for output in mapped(self._map, origin, record.value if isinstance(record, NotARecord) else record):
                dropped = False
                yield output
            if dropped:
                self.dropped += 1


def is_word_table(file: File, pieces: Generator[Piece, None, None], request: ReadRequest) -> bool:
    """Tell whether the file's `pieces` give a word in each row. Its sentences could cross the ends of pieces."""
    if request.by_spec.layout != "conll" or (FORMATS.get(file.suffix) == "conll" and request.source.map is None):
        return False
    with closing(pieces):
        records = Reshaping(request).records(records_in(pieces))
        return has_word_rows(list(islice(records, SAMPLE_ROWS)), request.by_spec)
