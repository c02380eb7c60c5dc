"""The records of some slices, as one dataset in memory."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice

import numpy as np

from plait._core.arrays import IS_CUT, IS_USABLE, RECORD_KEYS, Arrays
from plait._core.errors import RecordError, show
from plait._core.hashing import array_fingerprint
from plait._core.ragged import Array, offsets_of
from plait._data.dataset.concatenation import join_pieces
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.summary import Summary, added_up, listing_of
from plait._data.store.manifest import Manifest
from plait._data.store.store import Store
from plait._data.streaming.shards import EncodedSlice, Shards
from plait._encoding.spec.added import AddedValues
from plait._encoding.spec.label_values import LabelValues

_NO_LISTING = np.zeros(0, np.uint8)


class JoinedSlices(RecordSet):
    """The numbers run on from one slice to the next. `firsts` has each slice's first, and then the count."""

    def __init__(self, shards: Shards, slices: Sequence[EncodedSlice]) -> None:
        self.spec, self.compiled, self.stores, self.slices = shards.spec, shards.compiled, (), slices
        self.firsts = offsets_of([len(each.arrays[IS_USABLE]) for each in slices])
        self.count = self.source_count = int(self.firsts[-1])
        first, *others = slices
        self.arrays, self.added, self.per_label = first.arrays, first.added, first.per_label
        if others:
            self.arrays = self._joined_arrays()
            self.added = {name: AddedValues.concatenate([each.added[name] for each in slices]) for name in first.added}
            self.per_label = {
                name: LabelValues.concatenate([each.per_label[name] for each in slices]) for name in first.per_label
            }
        self.usable = np.flatnonzero(self.arrays[IS_USABLE])

    def locate(self, numbers: Array) -> Array:
        return numbers

    def origins(self) -> Array:
        return np.arange(self.count)

    def summary(self) -> Summary:
        summaries = [summary_of(each, listing_of(each.skipped())) for each in self.slices]
        return added_up(summaries, self.firsts[:-1].tolist())

    def fingerprints_on(self, manifest_of: Callable[[Store], Manifest]) -> dict[str, str]:
        return {"data": array_fingerprint(self.arrays[RECORD_KEYS]), "spec": self.compiled.declaration.fingerprint()}

    def _joined_arrays(self) -> Arrays:
        index, chains = join_pieces([each.arrays for each in self.slices], self.compiled)
        return {name: np.concatenate(list(array.blocks), dtype=array.dtype) for name, array in index.items()} | chains


def summary_of(encoded: EncodedSlice, listing: Array = _NO_LISTING) -> Summary:
    """Count a slice's records. Listing the skipped ones may read the file, so that is left to the caller."""
    is_usable, reasons = encoded.arrays[IS_USABLE], dict(encoded.reasons)
    usable, cut = int(np.count_nonzero(is_usable)), int(np.count_nonzero(is_usable & encoded.arrays[IS_CUT]))
    return Summary(usable - cut, cut, len(is_usable) - usable, encoded.dropped, reasons, listing, encoded.notes)


def first_usable(shards: Shards) -> JoinedSlices:
    """Return the first slice that has a usable record."""
    every_section = (
        (number, section) for number, shard in enumerate(shards.shards) for section in range(shard.sections)
    )
    for shard, section in every_section:
        for encoded in _encoded(shards, shard, section):
            if encoded.arrays[IS_USABLE].any():
                return JoinedSlices(shards, [encoded])
    raise no_usable_record(shards)


def sample(shards: Shards, count: int) -> JoinedSlices:
    """Return about `count` slices from places far apart, or all if there are no more."""
    firsts = offsets_of([shard.sections for shard in shards.shards])
    chosen = np.unique(np.arange(count) * firsts[-1] // count) if firsts[-1] else firsts[:0]
    slices: list[EncodedSlice] = []
    for section, shard in zip(chosen.tolist(), (firsts.searchsorted(chosen, "right") - 1).tolist(), strict=True):
        slices += islice(_encoded(shards, shard, section - int(firsts[shard])), count // len(chosen))
    if not any(each.arrays[IS_USABLE].any() for each in slices):
        slices += first_usable(shards).slices
    return JoinedSlices(shards, slices)


def no_usable_record(shards: Shards, reasons: Mapping[str, int] | None = None) -> RecordError:
    skipped = f"all its records were skipped, for {show(dict(reasons))}" if reasons else None
    problem = f"has no usable record: {skipped or 'it is empty, or all its records were skipped or dropped by map'}"
    return RecordError(shards.name, None, problem, "Prepare one of its files without streaming=True, to see why")


def _encoded(shards: Shards, shard: int, section: int) -> Iterator[EncodedSlice]:
    with closing(shards.read(shard, section, shards.shards[shard].sections)) as slices:
        for raw in slices:
            yield shards.encode(raw, datetime.date.today())
