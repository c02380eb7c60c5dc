"""From files and objects to numbered slices of plain records, each of which knows where it came from."""

from plait._reading.remote import display_name
from plait._reading.scanning import Scan, read_records, scan
from plait._reading.slices import Chunk, Slice
from plait._reading.source import Source, SourceLike
from plait._reading.wanted import Wanted

__all__ = ["Chunk", "Scan", "Slice", "Source", "SourceLike", "Wanted", "display_name", "read_records", "scan"]
