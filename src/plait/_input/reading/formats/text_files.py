"""Plain text, with a document on each line that is not blank."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import IO

from plait._input.reading.files.opening import File
from plait._input.reading.json_text import carry
from plait._input.reading.slices import Piece
from plait._input.reading.source import ReadRequest


def pieces(file: File, stored: IO[bytes], request: ReadRequest) -> Iterator[Piece]:
    with file.as_text(stored, request.source.encoding) as text:
        entries = (
            (file.line(number), json.dumps({"text": line.removesuffix("\n")}, ensure_ascii=False))
            for number, line in file.numbered_lines(text)
            if line.strip()
        )
        yield from carry(entries, request.most_records)
