"""From paths, folders, globs, URLs and lists of paths to the files that they mean, in order."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from plait._core.errors import Error, RecordError, nearest, show
from plait._core.strings import common_start
from plait._input.reading import remote
from plait._input.reading.choosing import chosen_files
from plait._input.reading.endings import FORMATS, suffix_of
from plait._input.reading.files import File
from plait._input.reading.folders import Place, locate, matching, protocols_of, visible_children
from plait._input.reading.partitions import partition_of
from plait._input.reading.source import PathLike, Request, Source

# A worker may be unable to reach these, or to seek in them, so the driver reads a copy.
_COPIED_PROTOCOLS = {"http", "https", "memory", "tar", "zip"}


def find_files(paths: Iterable[PathLike], request: Request, scratch: Path) -> list[File]:
    copies = (scratch / str(number) for number in count())
    found: list[tuple[Place, File]] = []
    roots = []
    for path in paths:
        root, places = _matches(path, request)
        for place in places:
            file = _file(place, copies)
            listed = _listed(place, file, request.source)
            found += [(each, _file(each, copies)) for each in listed] if listed else [(place, file)]
            roots += [each.parent().path for each in listed] if listed else [root.path]
    shared = common_start([f"{root.rstrip('/')}/" for root in set(roots)]).rpartition("/")[0]
    return [replace(file, partition=partition_of(place.path, shared)) for place, file in found]


def _matches(given: object, request: Request) -> tuple[Place, list[Place]]:
    """The folder that the path leads to before it branches, and its files."""
    if not isinstance(given, str | os.PathLike):
        raise Error(f"A list of paths cannot also hold {show(given)}. Pass either paths or records.")
    place = locate(os.fspath(given))
    is_pattern = glob.has_magic(place.name)
    kind = None if is_pattern and remote.is_http(place.path) else place.kind()
    if kind == "file":
        return place.parent(), [place]
    if kind == "directory":
        root, matches = place, visible_children(place)
    elif kind is None and is_pattern:
        root, pattern = _split_pattern(place)
        matches = list(matching(root, pattern)) if root.kind() == "directory" else []
        if not matches:
            raise Error(f"No file matches {place.name}. Check the pattern and the working folder.")
    elif kind:
        raise Error(f"{place.name} is not a regular file, so it cannot be read twice. Save its content to a file.")
    else:
        raise _missing(place)
    reads_text = request.by_spec.layout in ("lines", "conll") or request.source.columns is not None
    files = chosen_files(place.name, root, matches, is_glob=kind is None, reads_text=reads_text)
    for file in files:
        if not file.system and not os.path.isfile(file.path):  # noqa: PTH113
            raise Error(f"{file.name} is a broken link, or no regular file. Fetch what it stands for, or remove it.")
    return root, files


def _split_pattern(place: Place) -> tuple[Place, list[str]]:
    """The folder above the first wildcard, and the parts from there on."""
    pattern: list[str] = []
    while glob.has_magic(place.name):
        if (part := place.name.rstrip("/").rpartition("/")[2]) == ".":
            place = place._replace(name=place.parent().name)  # the path has no such part
        else:
            pattern.insert(0, part)
            place = place.parent()
    return place, pattern


def _missing(place: Place) -> Error:
    close = None
    with suppress(Error):
        close = nearest(place.base, [sibling.base for sibling in place.parent().children()])
    cure = f"The nearest is {place.parent().child(close).name}" if close else "Check the path"
    return Error(f"There is no file or folder {place.name}. {cure}.")


def _file(place: Place, copies: Iterator[Path]) -> File:
    if not place.system or not (remote.is_http(place.path) or protocols_of(place.system) & _COPIED_PROTOCOLS):
        return File(place.name, place.path, place.system)
    copy = str(next(copies))
    remote.request(place.name, lambda: place.system.get_file(place.path, copy))
    return File(place.name, copy, shared=False)


def _listed(place: Place, file: File, source: Source) -> list[Place]:
    """A text file whose first line is the name of a data file stands for the files that it lists."""
    if file.suffix not in ("txt", "list", "lst", "") or not _is_listing(place, file, source):
        return []
    listed = []
    with file.open() as stored, file.as_text(stored, source.encoding) as lines:
        for number, name in enumerate(map(str.strip, lines), 1):
            if not name:
                continue
            if not (found := _listed_file(name, place)):
                cure = "List paths that are absolute, or relative to this list or to the working folder"
                raise RecordError(str(file.line(number)), None, f"there is no file {remote.display_name(name)!r}", cure)
            listed.append(found)
    return listed


def _is_listing(place: Place, file: File, source: Source) -> bool:
    """With `columns`, the lines may well be texts, and a text may end on a file's name."""
    first = next(iter(file.head(source.encoding).lstrip().splitlines()), "").strip()
    if "\t" in first or suffix_of(first) not in FORMATS:
        return False
    if source.columns is not None and " " in first:
        return not remote.is_http(place.path) and _listed_file(first, place) is not None
    return True


def _listed_file(name: str, listing: Place) -> Place | None:
    """Relative to the list, or else to the working folder, and always on the list's own file system."""
    if "://" in name:
        return None
    folder = listing.parent()
    options = [Place(posixpath.join(folder.name, name), posixpath.join(folder.path, name), listing.system)]
    if not listing.system:
        options.append(Place(name, str(Path(name).absolute())))
    return next((place for place in options if place.kind() == "file"), None)
