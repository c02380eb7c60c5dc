"""The names of a stream's stored arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait._core.ragged import Array

_CUT_PREVIEW = 6


class StreamArrayNames:
    """The texts "a b", "c" and "a b" give `ids` [5, 6, 7], `offsets` [0, 2, 3], two of `key`, and `ref` [0, 1, 0].

    Attributes:
        ids, offsets: The tokens of each stored row, already cut, and their bounds.
        key: A hash of each stored row.
        ref: The stored row of each record, or of each member of a group.
        cuts: For each cut: its position, the number of tokens lost, and the first of them.
        kinds: What made each token, as a `Kind`.
        types, split: A type id for each token, or for each row the position where they turn to 1.
        gold: For each row, its right choice and the position of its answer.
        row_bounds, record_key: If a record has several rows: its entries in `ref`, and a hash of them all.
        random_keys: For each token, the hash from which masking draws.
        crop: For each row, where its slot with random crops starts, its tokens, and how many of those fit.
        starts, ends, words: For each token, its characters and its word in its slot's text.
        images, image_texts: For each row of a chat, its images, and a hash of the text that each one was given.
        ids_by_image: The ids again, with a hash of its image for each token of an image.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.ids, self.offsets = f"{path}.ids", f"{path}.ids.offsets"
        self.key, self.ref, self.cuts = f"{path}.key", f"{path}.ref", f"{path}.cuts"
        self.kinds, self.types, self.split = f"{path}.kinds", f"{path}.types", f"{path}.split"
        self.gold, self.random_keys, self.crop = f"{path}.gold", f"{path}.lots", f"{path}.crop"
        self.row_bounds, self.record_key = f"{path}.rows.offsets", f"{path}.rows.key"
        self.starts, self.ends, self.words = f"{path}.starts", f"{path}.ends", f"{path}.words"
        self.images, self.image_texts = f"{path}.images", f"{path}.image_texts"
        self.ids_by_image = f"{path}.ids_by_image"

    def aligned(self, number: int) -> str:
        """Return the name of one of the arrays that `Tokens` stores beside its ids."""
        return f"{self.path}.aligned{number}"


def cuts_table(cuts: list[Any]) -> Array:
    """Make the `cuts` array from (position, number of tokens lost, their ids). Only the first few ids are kept."""
    table = np.full((len(cuts), 2 + _CUT_PREVIEW), -1, np.int32)
    for row, (position, count, ids) in zip(table, cuts, strict=True):
        preview = ids[:_CUT_PREVIEW]
        row[0], row[1], row[2 : 2 + len(preview)] = position, count, preview
    return table
