"""From files and objects to numbered slices of plain records, each of which knows where it came from."""

from plait._input.reading.remote import display_name
from plait._input.reading.scanning import Scan, read_records, scan
from plait._input.reading.slices import Chunk, Slice
from plait._input.reading.source import Source, SourceLike
from plait._input.reading.wanted import Wanted

__all__ = ["Chunk", "Scan", "Slice", "Source", "SourceLike", "Wanted", "display_name", "read_records", "scan"]
