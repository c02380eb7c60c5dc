"""Records as JSON text: how they are parsed, and how the driver carries them to a worker."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import xxhash

from plait._core.errors import Fault, Origin, show
from plait._core.notes import Note
from plait._input.limits import MAX_NESTING, is_too_large, nest_too_deeply, too_deep, too_large
from plait._input.reading.number_arrays import TextWithArrays, bytes_beside
from plait._input.reading.slices import CHUNK_RECORDS, Chunk, Piece, RecordOrFault, runs
from plait._input.reading.source import ReadRequest

Entry: TypeAlias = tuple[Origin, str | Fault | Note]
"""A record's JSON text or its fault, or a note on what stood between two records, with its origin."""

raw_decode = json.JSONDecoder().raw_decode


def parse_all(texts: Sequence[str | Fault]) -> list[RecordOrFault]:
    """Parse each text into a record, or into the Fault that says why it is no record."""
    records = [text if isinstance(text, Fault) else _parse(text) for text in texts]
    return within_nesting(records) if any(map(_may_nest_too_deeply, texts)) else records


def _may_nest_too_deeply(text: str | Fault) -> bool:
    if not isinstance(text, str) or not ("[" in text or text.find("{", 1) > 0):  # ten times quicker than counting
        return False
    return text.count("[") + text.count("{") > MAX_NESTING


def within_nesting(records: list[RecordOrFault]) -> list[RecordOrFault]:
    """Replace each record that nests too deeply by a Fault."""
    if nest_too_deeply(records):
        return [too_deep() if nest_too_deeply([record]) else record for record in records]
    return records


def carry(entries: Iterable[Entry], request: ReadRequest) -> Iterator[Piece]:
    """Group entries into pieces that hold them as JSON text, which is several times smaller than the objects."""
    for run in runs(entries, _measure, min(request.most_records, CHUNK_RECORDS), request.most_bytes):
        if len(run) == 1 and isinstance(run[0][1], str) and is_too_large(run[0][1]):
            run = [(run[0][0], too_large())]
        data = "\0".join([describe(entry) for entry in run]).encode(errors="surrogatepass")
        records = sum(not isinstance(text, Note) for _, text in run)
        size = len(data) + sum(bytes_beside(text) for _, text in run)
        yield Piece(partial(_unpack, run), xxhash.xxh3_128_hexdigest(data), records, size, size, True)


def describe(entry: Entry) -> str:
    """Return the text of an entry that a digest covers. The file's name is left out, so files can be moved."""
    origin, text = entry
    return f"{origin.unit} {origin.number} {text}"


def invalid_json(error: ValueError) -> Fault:
    problem = str(error).partition(";")[0]  # what follows is advice for Python programmers
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 25, 0) : error.pos + 25].strip()
        problem = f"{error.msg.removesuffix(' at')} near {show(near)}"
    return Fault("invalid JSON", None, f"this is not valid JSON ({problem})", "Mend the record, or remove it")


class NotARecord(Fault):
    """The fault of a value that is no object. It keeps the `value`, since `map` may still make a record of it."""

    value: object


def not_a_record(value: object) -> Fault:
    problem = f"a record must be an object with named columns, not {show(value)}"
    fault = NotARecord("not an object", None, problem, 'Write each record as in {"text": ...}')
    fault.value = value
    return fault


def _parse(text: str) -> RecordOrFault:
    try:
        value, end = raw_decode(text)  # `loads` takes twice as long on a short record
        if end < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except ValueError as error:
        return invalid_json(error)
    except RecursionError:
        return too_deep()
    if type(text) is TextWithArrays:
        value |= text.arrays
    return value if isinstance(value, dict) else not_a_record(value)


def _measure(entry: Entry) -> tuple[int, int]:
    """Return the entry's number of records and its length."""
    _, text = entry
    if isinstance(text, Note):
        return 0, 0
    return 1, len(text) + bytes_beside(text) if isinstance(text, str) else 0


def _unpack(entries: list[Entry]) -> list[Chunk]:
    texts: list[str | Fault] = []
    origins, notes = [], []
    for origin, text in entries:
        if isinstance(text, Note):
            notes.append((max(len(texts) - 1, 0), text))
        else:
            texts.append(text)
            origins.append(origin)
    return [Chunk(parse_all(texts), origins, notes=notes)]
