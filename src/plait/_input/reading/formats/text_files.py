"""Plain text, with a document on each line that is not blank."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import IO

from plait._core.errors import Origin, SourceFault
from plait._input.reading.files.opening import File, wrong_encoding
from plait._input.reading.json_text import carry
from plait._input.reading.slices import Chunk, Piece, RecordOrFault
from plait._input.reading.source import ReadRequest


def pieces(file: File, stored: IO[bytes], request: ReadRequest) -> Iterator[Piece]:
    with file.as_text(stored, request.source.encoding) as text:
        entries = (
            (file.line(number), json.dumps({"text": line.removesuffix("\n")}, ensure_ascii=False))
            for number, line in file.numbered_lines(text)
            if line.strip()
        )
        yield from carry(entries, request)


def parse_lines(name: str, first_line: int, data: bytes) -> list[Chunk]:
    """Give the records that `pieces` does for some whole lines of UTF-8."""
    records: list[RecordOrFault] = []
    origins = []
    for number, line in enumerate(data.splitlines(), first_line):
        try:
            text = line.decode("utf-8-sig")
        except UnicodeDecodeError:
            records.append(SourceFault(*wrong_encoding(None).args))
        else:
            if not text.strip():
                continue
            records.append({"text": text})
        origins.append(Origin(name, "line", number))
    return [Chunk(records, origins)]
