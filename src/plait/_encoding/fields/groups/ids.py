"""The ids that a table's rows and a group's members have in their files."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
import xxhash

from plait._core.arrays import Arrays
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.deduplicator import Deduplicator

_ANY_TEXT = "surrogatepass"


class IdArrays:
    """Stores ids as UTF-8, with a missing one empty. A group's members point at theirs with `ref`."""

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
        """Point each member at its table row's id. A member whose row is -1 has its own id stored."""
        inline = (table_rows < 0).nonzero()[0]
        own = [ids[member] for member in inline.tolist()] if any(ids) else [None] * min(len(inline), 1)
        own_refs, new = seen.assign(own, len(own))
        arrays = self.encode([own[number] for number in new])
        seen.extend(arrays[self.key], np.zeros(len(new), np.bool_), {}, {})
        refs = ~table_rows.astype(np.int32)
        refs[inline] = own_refs
        return arrays | {self.ref: refs}

    def texts(self, arrays: Arrays, rows: Array) -> Ragged:
        return Ragged(arrays[self.text], arrays[self.offsets]).take(rows)


RECORD_IDS = IdArrays("/record")


def decode_ids(texts: Ragged) -> list[str | None]:
    data, bounds = texts.values.tobytes(), texts.offsets.tolist()
    return [data[start:stop].decode("utf-8", _ANY_TEXT) or None for start, stop in pairwise(bounds)]


def id_keys(ids: Sequence[str | None]) -> Array:
    """Hash each id into a uint64, and a missing one to 0."""
    if all(ids):
        with suppress(UnicodeEncodeError):
            return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, ids)), np.uint64, len(ids))  # type: ignore[arg-type]
    digest, nothing = xxhash.xxh3_64_digest, bytes(8)
    digests = b"".join([digest(id.encode("utf-8", "surrogatepass")) if id else nothing for id in ids])
    return np.frombuffer(digests, ">u8").astype(np.uint64)
