"""Reading a run of a store's records as a slice."""

from __future__ import annotations

import datetime
import warnings
from collections.abc import Generator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from plait._core.arrays import IS_USABLE
from plait._core.errors import Origin
from plait._core.notes import NoteCounts
from plait._core.ragged import Array
from plait._data.dataset import saved
from plait._data.dataset.concatenation import Makeup
from plait._data.dataset.subsets import RowRanges, find_subset
from plait._data.dataset.summary import Skipped
from plait._data.store.leases import lease
from plait._data.store.paged import PageReader
from plait._data.store.ranged import RangedStore, snapshot_of
from plait._data.store.store import replaced
from plait._data.streaming.dataset import StreamingDataset
from plait._data.streaming.shards import EncodedSlice, Shards
from plait._data.streaming.stores.finding import find_folders
from plait._data.streaming.stores.listing import ListedStore, StoreContents, list_stores
from plait._data.streaming.stores.skipped import count_reasons, skipped_between

_MOST_LEASES = 8  # each takes a file descriptor, and a mix may have many datasets
_MANIFESTS_KEPT = 256
_WASTEFUL = 32  # times a slice's size, or times 1 MB
_SCATTERED = (
    "Streaming these stores downloads far more than it uses, since their records refer to rows all over a large "
    "table. Copy them to a local disk, or prepare the records with their members' texts in place of a table."
)


def stream_stores(paths: object, *, verify: bool, slice_bytes: int) -> StreamingDataset:
    return StreamingDataset(StoreShards(*list_stores(find_folders(paths), slice_bytes), verify, slice_bytes))


class StoreShards(Shards):
    """A section is a run of a store's records, and gives one slice. A store's sections have equally many records.

    A few stores are leased, so that a rebuild leaves their files alone. Of many, one that is rebuilt gives an error.
    """

    needs_workers = False

    def __init__(self, contents: StoreContents, stores: Sequence[ListedStore], verify: bool, slice_bytes: int) -> None:
        self._arguments = contents, stores, verify, slice_bytes
        self._makeup = contents.makeup()
        self.spec, self.compiled = contents.spec, self._makeup.compiled
        self.shards, self.options = [store.shard for store in stores], {"slice_bytes": slice_bytes}
        self._stores, self._verify = stores, verify
        self._open = lru_cache(_MANIFESTS_KEPT)(_reopen)
        if len(local := [store for store in stores if not store.folder.system]) <= _MOST_LEASES:
            for store in local:
                lease(Path(snapshot_of(store.folder, store.snapshot).path), self)

    def __reduce__(self) -> tuple[object, ...]:
        return StoreShards, self._arguments

    @property
    def makeup(self) -> Makeup:
        return self._makeup

    def read(self, shard: int, section: int, sections: int) -> Generator[EncodedSlice, None, None]:
        store = self._stores[shard]
        start, stop = store.records * section // sections, store.records * (section + 1) // sections
        if start < stop:
            yield self._slice(store, start, stop)

    def encode(self, raw: EncodedSlice, today: datetime.date) -> EncodedSlice:
        return raw

    def _slice(self, store: ListedStore, start: int, stop: int) -> EncodedSlice:
        reader = PageReader(self._open(store), verify=self._verify)
        manifest, stored = reader.store.manifest, reader.arrays()
        arrays = {
            name: stored[name].gather(*own) if isinstance(own, RowRanges) else own
            for name, own in find_subset(self.compiled, stored, np.arange(start, stop)).items()
        }
        size = max(sum(array.nbytes for array in arrays.values()), 1 << 20)
        if store.folder.system and reader.bytes_read > _WASTEFUL * size:
            warnings.warn(_SCATTERED, stacklevel=1)
        added, per_label = saved.read_values(manifest, stored, start, stop)
        is_first = start == 0  # a store does not say where its notes and dropped records were, so they all come here
        return EncodedSlice(
            arrays,
            origins=partial(_origins, store.folder.name, start),
            first_record=store.first_record + start,
            reasons=count_reasons(reader, start, stop, stop - start - int(np.count_nonzero(arrays[IS_USABLE]))),
            dropped=manifest.about["summary"]["dropped"] if is_first else 0,
            notes=list(NoteCounts(manifest.about.get("noted", ()))) if is_first else (),
            skipped=partial(_list_skipped, store, start, stop, self._verify),
            added=added,
            per_label=per_label,
        )


def _reopen(store: ListedStore) -> RangedStore:
    opened = RangedStore.reopen(store.folder, store.snapshot)
    if opened.manifest.about["fingerprints"]["data"] != store.shard.digest:  # a user's field stored something else
        raise replaced(store.folder.name)
    return opened


def _origins(name: str, start: int, records: Array) -> list[Origin]:
    return [Origin(name, "record", start + record) for record in records.tolist()]


def _list_skipped(store: ListedStore, start: int, stop: int, verify: bool) -> list[Skipped]:
    return skipped_between(PageReader(_reopen(store), verify=verify), start, stop)
