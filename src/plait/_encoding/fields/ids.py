"""The ids that a table's rows and a group's members have in their files."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.deduplicator import Deduplicator
from plait._encoding.fields.table import id_keys

_ANY_TEXT = "surrogatepass"


class IdColumns:
    """Ids as UTF-8, of which a missing one is empty. A group's members point at theirs with `ref`."""

    def __init__(self, path: str) -> None:
        self.text, self.offsets = f"{path}.id.text", f"{path}.id.text.offsets"
        self.key, self.ref = f"{path}.id.key", f"{path}.id.ref"

    def encode(self, ids: Sequence[str | None]) -> dict[str, Array]:
        texts = [(id or "").encode("utf-8", _ANY_TEXT) for id in ids]
        joined = Ragged.from_lengths(np.frombuffer(b"".join(texts), np.uint8), [len(text) for text in texts])
        return self.of(joined, id_keys(ids))

    def of(self, texts: Ragged, keys: Array) -> dict[str, Array]:
        return {self.text: texts.values, self.offsets: texts.offsets, self.key: keys}

    def encode_members(self, ids: Sequence[str | None], table_rows: Array, seen: Deduplicator) -> dict[str, Array]:
        """A member with a row in a stored table points at that row's id. The others, with -1, bring their own."""
        inline = (table_rows < 0).nonzero()[0]
        own = [ids[member] for member in inline.tolist()] if any(ids) else [None] * min(len(inline), 1)
        own_refs, new = seen.assign(own, len(own))
        columns = self.encode([own[number] for number in new])
        seen.extend(columns[self.key], np.zeros(len(new), np.bool_), {}, {})
        refs = ~table_rows.astype(np.int32)
        refs[inline] = own_refs
        return columns | {self.ref: refs}

    def texts(self, columns: Arrays, rows: Array) -> Ragged:
        return Ragged(columns[self.text], columns[self.offsets]).take(rows)


RECORD_IDS = IdColumns("/record")


def decode_ids(texts: Ragged) -> list[str | None]:
    data, bounds = texts.values.tobytes(), texts.offsets.tolist()
    return [data[start:stop].decode("utf-8", _ANY_TEXT) or None for start, stop in pairwise(bounds)]
