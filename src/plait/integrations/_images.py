"""Which records of a dataset have images in their chats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from plait._core.ragged import Array
from plait._data.dataset.record_set import RecordSet
from plait._encoding.fields.streams.stream import StreamNode


def have_images(records: RecordSet) -> Array:
    """Tell for each usable record whether any of its chats has an image."""
    arrays, stored = records.arrays, records.locate(records.usable)
    found = np.zeros(len(stored), np.bool_)

    def rows_have_images(node: StreamNode) -> Array:
        return np.diff(arrays[f"{node.names.images}.offsets"]) > 0

    for node in _image_streams(records.compiled.nodes):
        found |= rows_have_images(node)[node.stored_rows(arrays, stored)]
    for group in records.compiled.groups:
        for node in _image_streams(group.nodes):
            drawn = group.draw(arrays, stored, 0, 0, None)
            owners = np.arange(len(stored)).repeat(np.diff(drawn.offsets))
            found[owners[rows_have_images(node)[drawn.rows]]] = True
    return found


def _image_streams(nodes: Sequence[Any]) -> Iterator[StreamNode]:
    return (node for node in nodes if isinstance(node, StreamNode) and node.reads_images)
