"""From paths, folders, globs, URLs and lists of paths to the files that they mean, in order."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from pathlib import Path

from plait._core.errors import Error, RecordError, nearest, show
from plait._core.strings import common_start
from plait._input.reading.files import remote
from plait._input.reading.files.choosing import chosen_files
from plait._input.reading.files.indexes import index_of
from plait._input.reading.files.locations import Location, locate, matching, protocols_of, visible_children
from plait._input.reading.files.names import FORMATS, TOKEN_SUFFIXES, Partition, partition_of, suffix_of
from plait._input.reading.files.opening import File
from plait._input.reading.source import PathLike, ReadRequest, Source

# A worker may be unable to reach these, or to seek in their files, so the driver reads a copy.
_COPIED_PROTOCOLS = {"http", "https", "memory", "tar", "zip"}


def find_files(paths: Iterable[PathLike], request: ReadRequest, scratch: Path) -> list[File]:
    """Return the files that the paths mean. Those that only this process can reach are copied into `scratch`."""
    copies = (scratch / str(number) for number in count())
    file_at = cache(partial(_file, copies=copies))

    def listed(location: Location) -> list[Location]:
        return listed_in(location, file_at(location), request.source) if may_be_listing(location.name) else []

    def completed(location: Location, partition: Partition) -> File:
        file, index = file_at(location), index_of(location, request)
        return replace(file, partition=partition, index=file_at(index) if index else None)

    return [completed(*each) for each in find_locations(paths, request, listed)]


def find_locations(
    paths: Iterable[PathLike],
    request: ReadRequest,
    listed: Callable[[Location], list[Location]],
    for_each: Callable[..., Iterable[tuple[Location, list[Location]]]] = map,
) -> list[tuple[Location, Partition]]:
    """Return where the files are, each with its partition. `listed` gives the files that a file lists, if it does."""
    found: list[Location] = []
    roots = set()
    for root, locations in for_each(partial(_matches, request=request), paths):
        for location in locations:
            others = listed(location)
            found += others or [location]
            roots.update([each.parent().path for each in others] or [root.path])
    shared = common_start([f"{root.rstrip('/')}/" for root in roots]).rpartition("/")[0]
    return [(location, partition_of(location.path, shared)) for location in found]


def _matches(given: object, request: ReadRequest) -> tuple[Location, list[Location]]:
    """Return the folder that all of a path's files lie below, and those files."""
    if not isinstance(given, str | os.PathLike):
        raise Error(f"A list of paths cannot also hold {show(given)}. Pass either paths or records.")
    location = locate(os.fspath(given))
    is_pattern = glob.has_magic(location.name)
    kind = None if is_pattern and remote.is_http(location.path) else location.kind()
    if kind == "file":
        return location.parent(), [location]
    if kind == "directory":
        root, matches = location, visible_children(location)
    elif kind is None and is_pattern:
        root, pattern = split_pattern(location)
        matches = list(matching(root, pattern)) if root.kind() == "directory" else []
        if not matches:
            raise Error(f"No file matches {location.name}. Check the pattern and the working folder.")
    elif kind:
        raise Error(f"{location.name} is not a regular file, so it cannot be read twice. Save its content to a file.")
    else:
        raise _missing(location)
    reads_text = request.by_spec.layout in ("lines", "conll") or request.source.columns is not None
    reads_tokens = request.by_spec.vocabulary is not None
    files = chosen_files(
        location.name, root, matches, is_glob=kind is None, reads_text=reads_text, reads_tokens=reads_tokens
    )
    for file in files:
        if not file.system and not os.path.isfile(file.path):  # noqa: PTH113
            raise Error(f"{file.name} is a broken link, or no regular file. Fetch what it stands for, or remove it.")
    return root, files


def split_pattern(location: Location) -> tuple[Location, list[str]]:
    """Return the folder above a glob's first wildcard, and the glob's segments from there on."""
    pattern: list[str] = []
    while glob.has_magic(location.name):
        if (segment := location.name.rstrip("/").rpartition("/")[2]) == ".":
            location = location._replace(
                name=location.parent().name
            )  # only the name has the ".", since the path is normalised
        else:
            pattern.insert(0, segment)
            location = location.parent()
    return location, pattern


def _missing(location: Location) -> Error:
    close = None
    with suppress(Error):
        close = nearest(location.base, [sibling.base for sibling in location.parent().children()])
    cure = f"The nearest is {location.parent().child(close).name}" if close else "Check the path"
    return Error(f"There is no file or folder {location.name}. {cure}.")


def _file(location: Location, copies: Iterator[Path]) -> File:
    """Return the file at a location. If workers could not read it there, download it to the next path of `copies`."""
    if not location.system or not (remote.is_http(location.path) or protocols_of(location.system) & _COPIED_PROTOCOLS):
        return File(location.name, location.path, location.system)
    copy = str(next(copies))
    remote.with_retries(location.name, lambda: location.system.get_file(location.path, copy))
    return File(location.name, copy, shared=False)


def may_be_listing(name: str) -> bool:
    return suffix_of(name) in ("txt", "list", "lst", "")


def listed_in(location: Location, file: File, source: Source) -> list[Location]:
    """Return the files that a text file lists, one on each line. Any other file gives an empty list."""
    if not is_listing(location, file, source):
        return []
    listed = []
    with file.open() as stored, file.as_text(stored, source.encoding) as lines:
        for number, name in enumerate(map(str.strip, lines), 1):
            if not name:
                continue
            if not (found := _listed_file(name, location)):
                cure = "List paths that are absolute, or relative to this list or to the working folder"
                raise RecordError(str(file.line(number)), None, f"there is no file {remote.display_name(name)!r}", cure)
            listed.append(found)
    return listed


def is_listing(location: Location, file: File, source: Source) -> bool:
    """Tell whether the file's first line is the name of a data file."""
    first = next(iter(file.head(source.encoding).lstrip().splitlines()), "").strip()
    if "\t" in first or suffix_of(first) not in (*FORMATS, *TOKEN_SUFFIXES):
        return False
    may_be_text = source.columns is not None or suffix_of(first) in TOKEN_SUFFIXES
    if may_be_text and " " in first:  # the line may be a text that ends on a file's name
        return not remote.is_http(location.path) and _listed_file(first, location) is not None
    return True


def _listed_file(name: str, listing: Location) -> Location | None:
    """Find a file relative to the list, or else to the working folder, and only on the list's own file system."""
    if "://" in name:
        return None
    folder = listing.parent()
    options = [Location(posixpath.join(folder.name, name), posixpath.join(folder.path, name), listing.system)]
    if not listing.system:
        options.append(Location(name, str(Path(name).absolute())))
    return next((location for location in options if location.kind() == "file"), None)
