"""Finding the shards of a saved state among today's. The state holds no path, so the data may have moved."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import xxhash

from plait._core.ragged import Array
from plait._data.streaming.shards import Shard

MARKS = np.dtype([("name", "<i8"), ("size", "<i8"), ("digest", "<i8")])
"""What a state keeps of a shard: hashes of its path below the shards' common folder and of its digest, and its size."""
MISSING = -1


def marks_of(shards: Sequence[Shard]) -> Array:
    paths = [_parts(shard) for shard in shards]
    common = len(os.path.commonprefix([path[:-1] for path in paths]))
    marks = [
        (_hash("/".join(path[common:])), shard.size, _hash(shard.digest) if shard.digest else 0)
        for path, shard in zip(paths, shards, strict=True)
    ]
    return np.array(marks, MARKS)


def are_unchanged(saved: Array, now: Array) -> Array:
    """Compare shards by their sizes, and by their digests where both have one."""
    lacks_digest = (saved["digest"] == 0) | (now["digest"] == 0)
    return (saved["size"] == now["size"]) & (lacks_digest | (saved["digest"] == now["digest"]))


def match(saved: Array, shards: Sequence[Shard], now: Array) -> Array:
    """Return, for each saved shard, its number among today's or `MISSING`. `now` has today's marks.

    A shard is found by its name. Adding or dropping shards may change their common folder, so each folder is tried as
    the one that the saved names start from. A shard that has another name is found by its content.
    """
    if np.array_equal(saved["name"], now["name"]):
        return np.arange(len(saved))
    waiting: dict[int, list[int]] = defaultdict(list)
    for number, name in enumerate(saved["name"].tolist()):
        waiting[name].append(number)
    by_folder: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)
    for number, path in enumerate(map(_parts, shards)):
        for depth in range(len(path)):
            if candidates := waiting.get(_hash("/".join(path[depth:]))):
                pairs = by_folder[tuple(path[:depth])]
                if free := [each for each in candidates if each not in pairs]:  # a shard may be listed twice
                    pairs[free[0]] = number

    def fit(pairs: dict[int, int]) -> tuple[int, int]:
        return int(are_unchanged(saved[list(pairs)], now[list(pairs.values())]).sum()), len(pairs)

    found, pairs = np.full(len(saved), MISSING), max(by_folder.values(), key=fit, default={})
    found[list(pairs)] = list(pairs.values())
    unclaimed: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number in np.setdiff1d(np.flatnonzero(now["digest"]), found).tolist():
        unclaimed[now[["size", "digest"]][number].item()].append(number)
    for number in np.flatnonzero(found == MISSING).tolist():
        if candidates := unclaimed.get(saved[["size", "digest"]][number].item()):
            found[number] = candidates.pop(0)
    return found


def _parts(shard: Shard) -> list[str]:
    return shard.name.replace(os.sep, "/").split("/")


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) >> 1
