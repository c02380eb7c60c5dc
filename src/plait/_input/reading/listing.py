"""The files of a source that is streamed, and how each divides. Only one file of each kind is looked into."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from plait._core.errors import SpecError
from plait._input.reading.files.finding import find_locations, listed_in, may_be_listing
from plait._input.reading.files.indexes import index_of
from plait._input.reading.files.locations import Location
from plait._input.reading.files.names import Partition, suffix_of
from plait._input.reading.files.ranges import RangedFile
from plait._input.reading.named_files import allowed_by
from plait._input.reading.scanning import paths_or_objects, sources_in
from plait._input.reading.sections import Access, Division, read_request
from plait._input.reading.source import ReadRequest, Source, SourceLike, Wanted

T = TypeVar("T")

_MOST_HASHED = 1024
_THREADS = 16


class ListedFile(NamedTuple):
    """A file, the number of its source, a hash of its two ends or "", and how it is likely to divide."""

    file: RangedFile
    source: int
    digest: str
    division: Division


def list_files(given: SourceLike, wanted: Wanted, slice_bytes: int) -> tuple[list[Source], list[ListedFile]]:
    """Return the sources' options, without their paths, and the files of all sources in order."""
    sources = sources_in(given)
    found: list[tuple[RangedFile, int, Division]] = []
    for number, source in enumerate(sources):
        request = read_request(source, wanted, slice_bytes)
        files = _files_of(request)
        found += [(file, number, each) for file, each in zip(files, _divisions(files, request), strict=True)]
    digests = [""] * len(found)
    if len(found) <= _MOST_HASHED:
        files = [file for file, _, _ in found]
        digests = _for_each(RangedFile.digest_of_ends, files, is_remote=any(file.system for file in files))
    listed = [
        ListedFile(file, number, digest, each) for (file, number, each), digest in zip(found, digests, strict=True)
    ]
    if wanted.has_images:
        sources = [replace(source, may_read=allowed_by(source)) for source in sources]
    return [replace(source, path="") for source in sources], listed


def _files_of(request: ReadRequest) -> list[RangedFile]:
    paths, objects = paths_or_objects(request.source.path)
    if objects is not None:
        raise SpecError(
            "streaming=True reads files, in which a run can find its place again, and this source is made of Python "
            "objects. Leave out streaming=True, or save the records as JSON Lines or Parquet and pass the files."
        )
    paths = list(paths)
    is_remote = any("://" in str(path) for path in paths)
    with_records: set[str] = set()  # the suffixes whose first file was no list of other files

    def listed(location: Location) -> list[Location]:
        if not may_be_listing(location.name) or suffix_of(location.name) in with_records:
            return []
        if not (found := listed_in(location, RangedFile.at(location), request.source)):
            with_records.add(suffix_of(location.name))
        return found

    found = find_locations(paths, request, listed, lambda look, each: _for_each(look, each, is_remote=is_remote))
    needs_requests = any(each.system and (each.size is None or each.name.endswith(".bin")) for each, _ in found)
    return _for_each(lambda each: _ranged_file(request, *each), found, is_remote=needs_requests)


def _ranged_file(request: ReadRequest, location: Location, partition: Partition) -> RangedFile:
    file, index = RangedFile.at(location, partition), index_of(location, request)
    return replace(file, index=RangedFile.at(index)) if index else file


def _divisions(files: Sequence[RangedFile], request: ReadRequest) -> Iterator[Division]:
    """Estimate each file's division from the first file with its endings that is not empty."""
    by_kind: dict[tuple[str, str | None], Callable[[RangedFile], Division]] = {}
    for file in files:
        kind = file.suffix, file.compression
        if file.has_size and not file.size:
            yield Division(1, 1)
            continue
        if kind not in by_kind:
            by_kind[kind] = Access.of(file, request).estimator(file, request)
        division = by_kind[kind](file)
        yield division if file.is_seekable else division._replace(sections=1)


def _for_each(look: Callable[[Any], T], items: Iterable[Any], *, is_remote: bool) -> list[T]:
    if not is_remote:
        return list(map(look, items))
    with ThreadPoolExecutor(_THREADS, "plait") as threads:
        return list(threads.map(look, items))
