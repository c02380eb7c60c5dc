"""Stores as shards.

finding    From paths, globs and URLs to the stores' folders
listing    The little that is kept of each store, and the check that they can be joined
reading    `StoreShards`, which reads a run of a store's records as a slice
skipped    Finding a slice's skipped records in its store's listing
"""

from plait._data.streaming.stores.reading import stream_stores

__all__ = ["stream_stores"]
