"""Hive partitions: columns that stand in the names of folders, as in `train/lang=en/part-0.parquet`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeAlias
from urllib.parse import unquote

from plait._core.hashing import fingerprint
from plait._input.reading.slices import Chunk, Piece

Partition: TypeAlias = tuple[tuple[str, str | None], ...]
_FOLDER = re.compile(r"(\w[\w .%-]*)=([^=]*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_partition(folder_name: str) -> bool:
    return bool(_FOLDER.fullmatch(folder_name))


def partition_of(path: str, root: str) -> Partition:
    """Only folders below `root` count, so that moving the data changes nothing. Values are text, as in a CSV file."""
    folders = path.removeprefix(root).split("/")[:-1]
    found = (match for match in map(_FOLDER.fullmatch, folders) if match)
    return tuple((unquote(match[1]), None if match[2] == _NULL else unquote(match[2])) for match in found)


def with_partition(piece: Piece, partition: Partition) -> Piece:
    """Each record gains the columns that it lacks."""
    read = partial(_read, piece.read, partition)
    return piece._replace(read=read, digest=fingerprint(piece.digest, partition))


def _read(read: Callable[[], Iterable[Chunk]], partition: Partition) -> Iterator[Chunk]:
    for chunk in read():
        for record in chunk.records:
            if isinstance(record, dict):
                record |= {name: value for name, value in partition if record.get(name) is None}
        yield chunk
