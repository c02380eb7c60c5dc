"""Raw files as shards: a slice is parsed and tokenized when a loader comes to it.

preparing    What `prepare(streaming=True)` does before it returns. Start here
sample       What must be known before the first batch, and is taken from the first records
file_shards  Reads and encodes the slices
table_rows   Gives a slice its own copy of the table rows that it refers to
"""

from plait._data.streaming.files.preparing import SLICE_BYTES, prepare_files

__all__ = ["SLICE_BYTES", "prepare_files"]
