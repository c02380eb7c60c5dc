"""The two ways through a source: hashed and cut into slices for `prepare`, or record by record."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import xxhash

from plait._core.errors import Fault, Origin
from plait._core.folders import scratch_folder
from plait._core.hashing import fingerprint
from plait._core.notes import Note
from plait._input.file_access import FileAccess
from plait._input.reading.files.finding import find_files
from plait._input.reading.files.names import FORMATS
from plait._input.reading.files.opening import File
from plait._input.reading.formats import file_pieces
from plait._input.reading.formats.arrow import class_lists
from plait._input.reading.formats.objects import features_of, given_records, is_dataset
from plait._input.reading.json_text import Entry, carry, describe
from plait._input.reading.named_files import access_in, allowed_by, hash_named_files, with_access
from plait._input.reading.reshaping.steps import Reshaping, is_word_table
from plait._input.reading.slices import Piece, Slice, records_in, slices_of
from plait._input.reading.source import ReadRequest, Source, SourceLike, Wanted

PART_RECORDS = 32_768


@dataclass(frozen=True)
class Scan:
    """A source that has been hashed, which is all that `prepare` needs to find it in the cache.

    Attributes:
        digest: A hash of the content and of the way to read it. Paths are no part of it.
        size: The source's bytes.
        dropped: The number of records for which `map` gave nothing.
        class_lists: Gives the names of each ClassLabel column, file by file.
        pieces: Reads the source from its start.
        part_records: The most records in a slice.
        named_files: If the spec reads images, a hash of the content and the paths of the files that records name.
    """

    digest: str
    size: int
    dropped: int
    class_lists: Callable[[], Iterator[list[str]]]
    pieces: Callable[[], Iterator[Piece]]
    part_records: int
    named_files: tuple[str, ...] = ()

    @classmethod
    def empty(cls) -> Scan:
        return cls("", 0, 0, lambda: iter(()), lambda: iter(()), PART_RECORDS)

    def slices(self) -> Iterator[Slice]:
        """Cut the source into slices, lazily. Every call gives the same slices."""
        return slices_of(self.pieces(), self.part_records)


@contextmanager
def scan(source: SourceLike, wanted: Wanted, *, part_records: int = PART_RECORDS) -> Iterator[Scan]:
    """Hash a source. The scan can be read until the `with` block ends and its temporary files are deleted."""
    with scratch_folder() as scratch:
        scans = [reading.scan() for reading in _readings(source, wanted, part_records, scratch)]
        yield scans[0] if len(scans) == 1 else _one_after_another(scans, part_records)


def read_records(source: SourceLike, wanted: Wanted) -> Iterator[tuple[Origin, dict[str, Any]]]:
    """Yield the records that `scan` would give, one by one. Raise RecordError at the first that cannot be read."""
    with scratch_folder() as scratch:
        for reading in _readings(source, wanted, PART_RECORDS, scratch):
            for origin, record in records_in(reading.pieces()):
                if isinstance(record, Fault):
                    raise record.at(origin)
                if not isinstance(record, Note):
                    yield origin, record


def sources_in(given: Any) -> list[Source]:
    """Return each of a list of sources, or the one source."""
    is_several = isinstance(given, list | tuple) and any(isinstance(each, Source) or is_dataset(each) for each in given)
    return [each if isinstance(each, Source) else Source(each) for each in (given if is_several else [given])]


def _readings(given: Any, wanted: Wanted, most_records: int, scratch: Path) -> Iterator[_Reading]:
    for number, source in enumerate(sources_in(given)):
        (own_scratch := scratch / str(number)).mkdir()
        yield _Reading(ReadRequest(source, wanted, most_records), own_scratch)


def _one_after_another(scans: list[Scan], part_records: int) -> Scan:
    def pieces() -> Iterator[Piece]:
        return chain.from_iterable(each.pieces() for each in scans)

    def classes() -> Iterator[list[str]]:
        return chain.from_iterable(each.class_lists() for each in scans)

    digest = fingerprint(*(each.digest for each in scans))
    size = sum(each.size for each in scans)
    dropped = sum(each.dropped for each in scans)
    named_files = tuple(own for each in scans for own in each.named_files)
    return Scan(digest, size, dropped, classes, pieces, part_records, named_files)


class _Reading:
    """One pass over a source.

    Plain files are hashed as bytes, and the workers do all the rest. Python objects, `map` and rows of single words
    need this process to see every record, so their records are written to a temporary file, the spool.
    """

    def __init__(self, request: ReadRequest, scratch: Path) -> None:
        self._request = request
        self._scratch = scratch
        self._reshaping = Reshaping(request)
        paths, self._objects = paths_or_objects(request.source.path)
        self._files = find_files(paths, request, scratch)
        is_plain = self._objects is None and request.source.map is None
        word_tables = (is_word_table(file, file_pieces(file, 0, request), request) for file in self._files)
        self._needs_spool = not is_plain or any(word_tables)

    def scan(self) -> Scan:
        scan = self._spool(self._scratch / "spool") if self._needs_spool else self._hash_files()
        if not self._request.by_spec.has_images:
            return scan
        contents, paths = hash_named_files(scan.pieces(), self._request.by_spec)
        urls = sorted(each for each in self._allowed if "://" in each)
        named_files = fingerprint(contents, paths, urls)
        return replace(scan, digest=fingerprint(scan.digest, contents), named_files=(named_files,))

    def pieces(self) -> Iterator[Piece]:
        if self._needs_spool:
            return self._with_access(carry(self._entries(), self._request), self._files)
        return self._reshaped_pieces(lambda file: file_pieces(file, 0, self._request))

    @cached_property
    def _allowed(self) -> tuple[str, ...]:
        return allowed_by(self._request.source)

    def _with_access(self, pieces: Iterator[Piece], files: list[File]) -> Iterator[Piece]:
        """If the spec reads images, tell each record what it may read. The pieces hold records of these files."""
        if not self._request.by_spec.has_images:
            return pieces
        by_file: dict[str | None, FileAccess] = {file.name: access_in(file, self._allowed) for file in files}
        return (with_access(piece, by_file or {None: FileAccess.in_memory(self._allowed)}) for piece in pieces)

    def _hash_files(self) -> Scan:
        source = self._request.source
        seen = {}
        state = xxhash.xxh3_128()
        state.update(fingerprint(source.columns, source.encoding, source.quoting).encode())
        for file in self._files:
            stamp = file.stamp()
            digest, size = file.digest()
            kind = "json" if FORMATS.get(file.suffix) == "json" else file.suffix
            state.update(f"{digest} {kind} {file.compression}".encode())
            if file.index:
                state.update(file.index.digest()[0].encode())
            seen[file.path] = size, stamp
        digest = state.hexdigest()
        partitions = [list(file.partition) for file in self._files]
        if any(partitions):
            digest = fingerprint(digest, partitions)
        if self._reshaping.renaming:
            digest = self._reshaping.renaming.digest(digest)
        pieces = partial(self._reshaped_pieces, lambda file: _unchanged_pieces(file, *seen[file.path], self._request))
        total = sum(seen[file.path][0] for file in self._files)
        return Scan(digest, total, 0, self._class_lists, pieces, self._request.most_records)

    def _spool(self, path: Path) -> Scan:
        """Hash the records and keep them on disk, since objects may come only once and `map` may be random."""
        state = xxhash.xxh3_128()
        size = 0
        with path.open("wb") as spool:
            for piece in carry((_hashed(entry, state) for entry in self._entries()), self._request):
                pickle.dump(piece, spool)
                size += piece.size

        def pieces() -> Iterator[Piece]:
            return self._with_access(_spooled(path), self._files)

        dropped = self._reshaping.dropped
        return Scan(state.hexdigest(), size, dropped, self._class_lists, pieces, self._request.most_records)

    def _class_lists(self) -> Iterator[list[str]]:
        if is_dataset(self._objects):
            yield from class_lists(features_of(self._objects))
        for file in self._files:
            if FORMATS.get(file.suffix) == "parquet":
                from plait._input.reading.formats import parquet  # pyarrow takes long to import

                yield from class_lists(parquet.features_in(file))

    def _file_pieces(self) -> Iterator[Piece]:
        for file in self._files:
            yield from file_pieces(file, 0, self._request)

    def _reshaped_pieces(self, read: Callable[[File], Iterator[Piece]]) -> Iterator[Piece]:
        """Wrap the pieces of plain files, so that the workers unnest and rename their records."""
        reshaping = Reshaping(self._request)
        if reshaping.renaming:
            pieces = chain.from_iterable(map(read, self._files))
            for _, record in records_in(map(reshaping.unnested, pieces)):  # as a rule, the first has all the names
                reshaping.name_check.see(record)
                if reshaping.name_check.is_done:
                    break
            reshaping.name_check.finish()
        return chain.from_iterable(self._with_access(map(reshaping.piece, read(file)), [file]) for file in self._files)

    def _entries(self) -> Iterator[Entry]:
        """Reshape each record in this process, and yield it as JSON text."""
        objects, request = self._objects, self._request
        records = records_in(self._file_pieces()) if objects is None else given_records(objects, request)
        from_arrow = is_dataset(objects) or any(FORMATS.get(file.suffix) == "parquet" for file in self._files)
        yield from self._reshaping.entries(records, from_arrow=from_arrow, join_words=request.by_spec.layout == "conll")
        self._reshaping.name_check.finish()


def _hashed(entry: Entry, state: xxhash.xxh3_128) -> Entry:
    state.update(describe(entry).encode(errors="surrogatepass"))
    return entry


def paths_or_objects(given: Any) -> tuple[Iterable[Any], Iterable[Any] | None]:
    """Return the source's paths and None, or else no paths and its records."""
    if isinstance(given, str | os.PathLike):
        return [given], None
    if is_dataset(given):
        return [], given
    items = iter(given)
    first = list(islice(items, 1))
    if first and isinstance(first[0], str | os.PathLike):
        return chain(first, items), None
    return [], chain(first, items)


def _unchanged_pieces(file: File, size: int, stamp: int, request: ReadRequest) -> Iterator[Piece]:
    """Read the file, and refuse it if it changed after it was hashed, or the store would not match its key."""
    yield from file_pieces(file, size, request)
    if file.stamp() != stamp:
        raise file.changed()


def _spooled(path: Path) -> Iterator[Piece]:
    with path.open("rb") as spool:
        while spool.peek(1):
            yield pickle.load(spool)  # written a moment ago by this process, in a folder of its own
