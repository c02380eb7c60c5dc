"""Checksums for the pages of a snapshot's files, so that a piece of a file can be checked without the rest.

They are in one file of their own: 8 bytes for each page, for the files outside subfolders, in the order of their names.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import xxhash

from plait._data.store.files import Bytes, Checksum, checksum_of, write

PAGES = "pages.xxh3"
PAGE_BYTES, SUM_BYTES = 4096, 8  # a page is small, since a table's rows are read one here and one there


def page_sums(data: Bytes) -> bytes:
    """Hash each page of bytes that start at a page's start. The last page may be short."""
    view, digest = memoryview(data), xxhash.xxh3_64_digest
    return b"".join([digest(view[start : start + PAGE_BYTES]) for start in range(0, len(view), PAGE_BYTES)])


def pages_in(size: int) -> int:
    return -(-size // PAGE_BYTES)


def first_pages(files: Mapping[str, Checksum]) -> dict[str, int]:
    """Return the number of each file's first page among all. Earlier stores have no checksums for pages, so none."""
    firsts, count = {}, 0
    for name in sorted(files) if PAGES in files else ():
        if name != PAGES and "/" not in name:
            firsts[name] = count
            count += pages_in(files[name].size)
    return firsts


def write_with_pages(folder: Path, files: Mapping[str, Iterable[Bytes]]) -> dict[str, Checksum]:
    """Write these files, and the one with their pages' checksums."""
    with (folder / PAGES).open("wb") as sums:
        checksums = {name: write(folder / name, _summed(files[name], sums)) for name in sorted(files)}
    return checksums | {PAGES: checksum_of(folder / PAGES)}


def _summed(blocks: Iterable[Bytes], sums: IO[bytes]) -> Iterator[Bytes]:
    """Pass on a file's blocks, and write the checksums of its pages."""
    begun = b""  # the page that the blocks so far end in
    for block in blocks:
        yield block
        missing = PAGE_BYTES - len(begun)
        begun, rest = begun + bytes(block[:missing]), block[missing:]
        if len(begun) == PAGE_BYTES:
            whole = len(rest) - len(rest) % PAGE_BYTES
            sums.write(page_sums(begun) + page_sums(rest[:whole]))
            begun = bytes(rest[whole:])
    sums.write(page_sums(begun))
