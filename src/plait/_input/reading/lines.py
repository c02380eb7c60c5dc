"""Plain text, with a document on each line that is not blank."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from typing import IO

from plait._input.limits import MAX_RECORD_BYTES, too_large
from plait._input.reading.files import File
from plait._input.reading.records import carry
from plait._input.reading.slices import Piece
from plait._input.reading.source import Request


def pieces(file: File, stored: IO[bytes], request: Request) -> Iterator[Piece]:
    with file.as_text(stored, request.source.encoding) as text:
        lines = ((number, line) for number, line in numbered_lines(file, text) if line.strip())
        entries = ((file.line(number), json.dumps({"text": line}, ensure_ascii=False)) for number, line in lines)
        yield from carry(entries, request.most_records)


def numbered_lines(file: File, text: IO[str]) -> Iterator[tuple[int, str]]:
    """From 1, and without their ends."""
    for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise too_large().at(file.line(number))
        yield number, line.removeprefix("\ufeff").removesuffix("\n")  # files that were joined keep their marks
