"""A request for a range of a file on a web server, which may ignore the range and send the whole file."""

from __future__ import annotations

import re
from http import HTTPStatus
from typing import Any

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)?")
_SKIPPED_BYTES = 1 << 20  # held at once


class Response:
    """One answer, whose body is read as it arrives. fsspec's `cat_file` would take in a whole file, unannounced.

    Attributes:
        is_range: Whether the server has heeded the range.
        size: The whole file's size, if the server tells.
        version: The file's ETag or else its date, or "".
    """

    def __init__(self, system: Any, url: str, byte_range: tuple[int, int] | None) -> None:
        headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if byte_range:
            headers["Range"] = f"bytes={byte_range[0]}-{byte_range[1] - 1}"
        self._stream: Any = None
        self._position, self.is_range, self.version = 0, True, ""
        self.size: int | None = 0
        try:
            self._stream = system.open(url, "rb", block_size=0, size=1, headers=headers)  # a size spares a request
        except Exception as error:
            if getattr(error, "status", None) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            return  # the file is empty, or shorter than it was
        answer = self._stream.r
        self.version = answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")
        self.is_range, self.size = answer.status == HTTPStatus.PARTIAL_CONTENT, answer.content_length
        if self.is_range:
            found = _CONTENT_RANGE.match(answer.headers.get("Content-Range", ""))
            self._position = int(found[1]) if found else 0
            self.size = int(found[2]) if found and found[2] else None
        if answer.headers.get("Content-Encoding", "identity") != "identity":  # we get other bytes than it counts
            self.size = None

    def skip_to(self, position: int) -> None:
        """Pass over the bytes that a server sends before the range."""
        while self._position < position and self.read(min(position - self._position, _SKIPPED_BYTES)):
            pass
        if self._position != position:
            raise ConnectionError

    def read(self, count: int, /) -> bytes:
        data: bytes = self._stream.read(count) if self._stream else b""
        self._position += len(data)
        return data

    def close(self) -> None:
        if self._stream:
            self._stream.close()


def is_web(system: Any) -> bool:
    """Tell whether this is fsspec's file system for HTTP itself, and not a cache in front of that."""
    return type(system).__name__ == "HTTPFileSystem"
