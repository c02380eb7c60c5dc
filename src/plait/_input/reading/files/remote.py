"""Requests to other machines, which may fail for a moment, and whose addresses may hold secrets."""

from __future__ import annotations

import io
import os
import re
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import IO, Any, TypeVar

from plait._core.errors import RecordError
from plait._core.folders import NO_ROOM

T = TypeVar("T")

_PAUSES = (0.25, 1, 4)  # seconds before each further try
_PERMANENT_ERRORS = (FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError, ImportError, TypeError)
_REASONS = {status.value: status.phrase for status in HTTPStatus}
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/?#:@\[]*:(?!\d+/)[^@]*@)?(?:[^/?#]*@)?")  # a password may hold "/" or "@"


class NoSuchFile(RecordError):
    """The other machine has answered that nothing is at this address."""


def display_name(url: str) -> str:
    """Return a name fit for messages and stores. A URL loses its password, and its query, which may be a signature."""
    if "://" not in url:
        return url
    link = next(link for link in url.split("::") if "://" in link)  # a cache in a chain has no path of its own
    link = _CREDENTIALS.sub("", link, count=1)
    return re.split(r"[?#]" if is_http(link) else r"\?(?=[^/]*=)", link)[0]  # elsewhere "?" may be a glob's


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def with_retries(name: str, action: Callable[[], T]) -> T:
    """Run `action`, and run it again after a transient failure. Raise a RecordError about `name` if it keeps failing.

    The library's own error quotes the whole address, so that error is neither shown nor chained.
    """
    pauses = iter(_PAUSES)
    while True:
        try:
            return action()
        except Exception as error:
            if isinstance(error, RecordError) or getattr(error, "errno", None) in NO_ROOM:
                raise
            pause = next(pauses, None) if _is_transient(error) else None
            failure = _failure(name, error)
        if pause is None:
            raise failure
        time.sleep(pause)


class RemoteStream(io.RawIOBase):
    """A file on an fsspec file system. After a failed read it is opened again, at the same position."""

    def __init__(self, name: str, path: str, system: Any) -> None:
        self._name, self._path, self._system = name, path, system
        self._stream: IO[bytes] | None = None
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._move(lambda stream: stream.seek(offset, whence))
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._move(lambda stream: stream.read(len(buffer)))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        super().close()

    def _move(self, action: Callable[[IO[bytes]], T]) -> T:
        """Run a read or a seek with retries, and remember the position that it reaches."""

        def attempt() -> T:
            stream, self._stream = self._stream, None
            if stream is None:
                stream = self._system.open(self._path, "rb")
                if self._position:
                    stream.seek(self._position)
            result = action(stream)
            self._stream, self._position = stream, stream.tell()
            return result

        return with_retries(self._name, attempt)


def _status(error: Exception) -> int | None:
    """Return the HTTP status of an error from aiohttp, requests or httpx."""
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) else None


def _is_transient(error: Exception) -> bool:
    if status := _status(error):
        return status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
    return not isinstance(error, _PERMANENT_ERRORS)


def _failure(name: str, error: Exception) -> RecordError:
    if isinstance(error, FileNotFoundError):
        return NoSuchFile(name, None, "there is no file or folder at this address", "Check the address")
    status = _status(error)
    cause = f"HTTP {status} {_REASONS.get(status, '')}".strip() if status else type(error).__name__
    if _is_transient(error):
        problem = f"the download failed {len(_PAUSES) + 1} times ({cause})"
        return RecordError(name, None, problem, "Check the address and the connection, and run again")
    cure = "Check the address and your credentials, and that a signed address has not expired"
    return RecordError(name, None, f"the download failed ({cause})", cure)
