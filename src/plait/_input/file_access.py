"""Which files and URLs a record may name, and where its relative paths count from."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import xxhash

from plait._core.errors import Fault, show
from plait._input.limits import MAX_RECORD_BYTES

_HUB_SNAPSHOT = re.compile(r"(.*/(?:datasets|models|spaces)--[^/]+)/snapshots/[^/]+/")


class FileAccess(NamedTuple):
    """What the records of one file may read.

    Attributes:
        start: The absolute folder from which relative paths count. None for a file on another machine.
        allowed: The absolute folders and the starts of URLs that may be read.
        is_confined: False for records that were given in memory, which may name any path.
    """

    start: str | None
    allowed: tuple[str, ...] = ()
    is_confined: bool = True

    @classmethod
    def in_memory(cls, allowed: tuple[str, ...] = ()) -> FileAccess:
        return cls(os.getcwd(), allowed, is_confined=False)

    def absolute(self, name: str) -> str | None:
        """Return the path that a path or a `file://` URL stands for, whether or not it may be read."""
        if name[:7].lower() == "file://":
            name = unquote(name[7:].removeprefix("localhost"))
        if not self.is_confined:
            name = os.path.expanduser(name)
        if os.path.isabs(name):
            return name
        return None if self.start is None else os.path.join(self.start, name)

    def permitted_path(self, name: str) -> str:
        """Return the absolute path of the file that a record names. Raise a Fault if it may not be read."""
        if (path := self.absolute(name)) is None:
            problem = f"{show(name)} counts from the record's own file, which is on another machine"
            cure = "Download the folder, or turn the path into a URL with map= and allow that with may_read="
            raise Fault("file not allowed", None, problem, cure)
        folder, base = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), base)
        if self.is_confined and not self._holds(target := os.path.realpath(path), path):
            problem = f"{show(name)} leads to {target}, outside the source's folder"
            cure = f"If you trust the records, pass plait.Source(path, may_read=[{os.path.dirname(target)!r}])"
            raise Fault("file not allowed", None, problem, cure)
        return path

    def _holds(self, target: str, link: str) -> bool:
        folders = [os.path.realpath(each) for each in (self.start, *self.allowed) if each and "://" not in each]
        if any(_is_below(target, folder) for folder in folders):
            return True
        return _is_hub_link(link, target) and any(_is_below(link, folder) for folder in folders)

    def may_fetch(self, url: str) -> bool:
        return any(_starts_with(url, start) for start in self.allowed if "://" in start)


def _is_below(path: str, folder: str) -> bool:
    return path.startswith(os.path.join(folder, ""))


def _is_hub_link(link: str, target: str) -> bool:
    """Tell whether the Hugging Face cache made this link, to its repository's blobs or to those that all share."""
    if not (snapshot := _HUB_SNAPSHOT.match(link)):
        return False
    return any(_is_below(target, f"{owner}/blobs") for owner in (snapshot[1], os.path.dirname(snapshot[1])))


def _starts_with(url: str, start: str) -> bool:
    """Compare whole parts, so that "https://a.org" allows neither "https://a.org.b.net" nor "https://a.org@b.net"."""
    try:
        found, wanted = urlsplit(url), urlsplit(start)
    except ValueError:
        return False
    if found.scheme != wanted.scheme or wanted.netloc.lower() not in ("", found.netloc.lower()):
        return False
    folder = wanted.path.rstrip("/")
    return not folder or (found.path.startswith(f"{folder}/") and ".." not in re.split(r"[/\\]", unquote(found.path)))


class RecordWithAccess(dict[str, Any]):
    """A record that knows what it may read. That is no column, so neither a file nor `map` can set it."""

    def __init__(self, columns: Mapping[str, Any], access: FileAccess) -> None:
        super().__init__(columns)
        self.access = access


def access_of(record: object) -> FileAccess:
    """Return what a record may read. One that no reader has made was given in memory."""
    return record.access if isinstance(record, RecordWithAccess) else FileAccess.in_memory()


def file_checksum(path: str) -> tuple[bytes, int]:
    """Return the hash and the size of a file. Raise OSError if it is missing, too large or no regular file."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is no regular file")
    if status.st_size > MAX_RECORD_BYTES:
        raise OSError(0, f"it is over the limit of {MAX_RECORD_BYTES >> 20} MB")
    return _checksum(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns), status.st_size


@lru_cache(maxsize=1 << 15)
def _checksum(path: str, *version: int) -> bytes:
    """`prepare` asks twice for each file: for the store's key, and for the record."""
    state = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            state.update(block)
    return state.digest()
