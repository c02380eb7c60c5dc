"""The files that a source's records name, such as images: what the records may read, and a hash of it for the cache."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from plait._core.errors import Fault
from plait._input.file_access import FileAccess, RecordWithAccess, file_checksum
from plait._input.reading.files.finding import split_pattern
from plait._input.reading.files.locations import locate
from plait._input.reading.files.opening import File
from plait._input.reading.slices import Chunk, Piece, RecordOrFault, records_in
from plait._input.reading.source import Source, Wanted

_LONGEST_PATH = 4096


def allowed_by(source: Source) -> tuple[str, ...]:
    """Return the source's `may_read` with absolute paths, and each folder that it names itself or through a glob."""
    allowed = [each if "://" in each else locate(each).path for each in map(str, source.may_read or ())]
    for path in source.path if isinstance(source.path, list | tuple) else [source.path]:
        if not isinstance(path, str | os.PathLike):
            break
        if not os.fspath(path) or _is_remote(os.fspath(path)):
            continue
        location = locate(os.fspath(path))
        if location.kind() == "directory":
            allowed.append(location.path)
        elif location.kind() is None and glob.has_magic(location.name):
            allowed.append(split_pattern(location)[0].path)
    return tuple(dict.fromkeys(allowed))


def access_in(file: File, allowed: tuple[str, ...]) -> FileAccess:
    is_remote = file.system or _is_remote(file.name)  # a download's copy has no `system`
    return FileAccess(None if is_remote else str(Path(file.path).parent), allowed)


def _is_remote(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def with_access(piece: Piece, by_file: Mapping[str | None, FileAccess]) -> Piece:
    """Return a piece whose records know what they may read. `by_file` goes by the file in a record's origin."""
    return piece._replace(read=partial(_read_with_access, piece.read, by_file))


def _read_with_access(read: Callable[[], Iterable[Chunk]], by_file: Mapping[str | None, FileAccess]) -> Iterator[Chunk]:
    for chunk in read():
        records: list[RecordOrFault] = [
            record if isinstance(record, Fault) else RecordWithAccess(record, by_file[origin.file])
            for record, origin in zip(chunk.records, chunk.origins, strict=True)
        ]
        yield replace(chunk, records=records)


def hash_named_files(pieces: Iterable[Piece], wanted: Wanted) -> tuple[str, str]:
    """Return a hash of the content of the files that the records name, and one of their absolute paths.

    Only a field knows which texts are paths. So every text that names a file which may be read counts as one.
    """
    contents, paths = xxhash.xxh3_128(), xxhash.xxh3_128()
    for number, (_, record) in enumerate(records_in(pieces)):
        if not isinstance(record, RecordWithAccess):
            continue
        values = [value for name, value in record.items() if name in wanted]
        for place, text in enumerate(_texts_in([values, wanted.constants])):
            with suppress(Fault, OSError, ValueError):
                if len(text) < _LONGEST_PATH and os.path.isfile(record.access.absolute(text) or ""):  # noqa: PTH113
                    path = record.access.permitted_path(text)
                    contents.update(f"{number} {place} ".encode() + file_checksum(path)[0])
                    paths.update(os.fsencode(path) + b"\0")
    return contents.hexdigest(), paths.hexdigest()


def _texts_in(value: Any) -> Iterator[str]:
    """Yield every text in a value, also those in JSON that it holds as text, as a CSV file's cell does."""
    if isinstance(value, str):
        yield value
        if value.lstrip().startswith(("[", "{")):
            with suppress(ValueError, RecursionError):
                yield from _texts_in(json.loads(value))
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            if not isinstance(inner, int | float):
                yield from _texts_in(inner)
