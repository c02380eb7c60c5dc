"""From files and Python objects to slices of plain records, each of which knows its file and line.

`scanning` drives the steps, so start there. In the order in which the data passes:

    source      What the user asks for (`Source`), and which columns the spec reads (`Wanted`).
    files/      Finds the files, and opens them.
    formats/    Has a reader for each format, which turns a file into pieces of records.
    reshaping/  Unnests SQuAD, renames columns, and joins rows of single words into sentences.
    json_text   Parses records, and carries them to the workers as JSON text. `number_arrays` spares arrays that.
    slices      Groups the pieces into slices, one for each part of a store.

For streaming, `listing` finds the files without reading them, and `sections` reads a part of one.

The *driver* is the process that calls `prepare`. It finds where records start, and the workers parse them.
"""

from plait._input.reading.files.remote import display_name
from plait._input.reading.scanning import PART_RECORDS, Scan, read_records, scan
from plait._input.reading.slices import Chunk, Slice
from plait._input.reading.source import Source, SourceLike, Wanted

__all__ = [
    "PART_RECORDS",
    "Chunk",
    "Scan",
    "Slice",
    "Source",
    "SourceLike",
    "Wanted",
    "display_name",
    "read_records",
    "scan",
]
