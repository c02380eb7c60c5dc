"""Data that is read as it goes.

dataset    `StreamingDataset`, which users hold
shards     What a loader needs of it: shards, their sections, and each slice's arrays
files/     Raw files as shards, for `prepare`
joined     Some slices as one dataset in memory
mixture    One or more streaming datasets, with their weights
"""

from plait._data.streaming.dataset import StreamingDataset

__all__ = ["StreamingDataset"]
