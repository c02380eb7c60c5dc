"""What is kept of each store until it is read. Only its manifest is opened for that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from plait._core.errors import SpecError
from plait._core.folders import scratch_folder
from plait._data.dataset import saved
from plait._data.dataset.concatenation import Makeup
from plait._data.dataset.migrations import compiled_for
from plait._data.dataset.stored import ROWS, SPEC, read_spec
from plait._data.store.manifest import Manifest
from plait._data.store.paged import PagedArray, PageReader
from plait._data.store.ranged import RangedStore
from plait._data.streaming.shards import Shard
from plait._encoding.spec import Spec
from plait._encoding.spec.added import Added
from plait._encoding.spec.label_values import PerLabel
from plait._input.reading.files.locations import Location

_SLICE_RECORDS = 4096
_THREADS, _AT_ONCE = 16, 256  # for the manifests of remote stores
_HEADER_BYTES = 128  # of nearly every .npy file


class ListedStore(NamedTuple):
    """A store's `records` include the skipped ones. `first_record` counts those of the stores before it."""

    shard: Shard
    folder: Location
    snapshot: str
    records: int
    first_record: int


class StoreContents(NamedTuple):
    """What a store's records consist of. `added` and `per_label` are those of no record, for their shapes."""

    spec: Spec
    manifest: Manifest
    added: Added
    per_label: PerLabel

    @classmethod
    def of(cls, store: RangedStore) -> StoreContents:
        values = saved.read_values(store.manifest, PageReader(store, verify=True).arrays(), 0, 0)
        return cls(_spec_of(store), store.manifest, *values)

    def makeup(self) -> Makeup:
        return Makeup.of(compiled_for(self.manifest, self.spec._compiled), self.manifest, self.added, self.per_label)


def list_stores(folders: Sequence[Location], slice_bytes: int) -> tuple[StoreContents, list[ListedStore]]:
    """Return the first store's contents, and an entry for each store. Refuse stores that cannot be joined."""
    stores = _opened(folders)
    first = next(stores)
    contents = StoreContents.of(first)
    listed, alike = [_listed(first, 0, slice_bytes)], {_signature(first)}
    for store in stores:
        if (signature := _signature(store)) not in alike:
            cure = "Prepare them with one, which reuses their tokens, or save each after with_spec()"
            if unlike := contents.makeup().why_unlike(StoreContents.of(store).makeup(), cure):
                raise SpecError(f"The stores in {first.folder.name} and {store.folder.name} {unlike}.")
            alike.add(signature)
        listed.append(_listed(store, listed[-1].first_record + listed[-1].records, slice_bytes))
    return contents, listed


def _opened(folders: Sequence[Location]) -> Iterator[RangedStore]:
    if not any(folder.system for folder in folders):
        yield from map(RangedStore.open, folders)
        return
    with ThreadPoolExecutor(_THREADS) as threads:
        for start in range(0, len(folders), _AT_ONCE):
            yield from threads.map(RangedStore.open, folders[start : start + _AT_ONCE])


def _listed(store: RangedStore, first_record: int, slice_bytes: int) -> ListedStore:
    manifest = store.manifest
    summary = manifest.about["summary"]
    records = summary["kept"] + summary["cut"] + summary["skipped"]
    sizes = {name: manifest.files[file].size for name, file in manifest.columns.items()}
    by_size, by_count = -(-_bytes_in_slices(sizes) // slice_bytes), -(-records // _SLICE_RECORDS)
    sections = min(max(by_size, by_count), records)
    digest = manifest.about["fingerprints"]["data"]
    shard = Shard(store.folder.name, sum(sizes.values()), digest, sections, slices=sections, is_sequential=False)
    return ListedStore(shard, store.folder, manifest.snapshot, records, first_record)


def _bytes_in_slices(sizes: dict[str, int]) -> int:
    """Estimate the size of all slices from that of each array. A table's row counts as often as it is referred to."""
    uses = {}
    for name, size in sizes.items():
        if name.endswith(".ref") and (keys := sizes.get(f"{name[:-4]}.key", 0) - _HEADER_BYTES) > 0:
            uses[name[:-4]] = 2 * (size - _HEADER_BYTES) / keys  # a ref has 4 bytes, and a key 8
    total = 0.0
    for name, size in sizes.items():
        if name != ROWS and not name.startswith("/tables/"):
            path = ".".join(name.split(".")[: 2 if ".id." in name else 1])
            total += size if name.endswith(".ref") else size * uses.get(path, 1)
    return round(total)


def _signature(store: RangedStore) -> str:
    """Return a text that is equal only for stores that can be joined. Most that can be have the same."""
    manifest, about = store.manifest, store.manifest.about
    values = [(each["group"], each["name"], each.get("stream")) for each in saved.listed_values(manifest)]
    shapes = [PagedArray(PageReader(store, verify=True), name).form[1][1:] for name in saved.value_arrays(manifest)]
    own_code = about.get("own_fields", {}).get("code")
    spec = manifest.files[f"{SPEC}/spec.json"].digest
    return repr((spec, manifest.revision, about.get("choices"), own_code, values, shapes))


def _spec_of(store: RangedStore) -> Spec:
    reader = PageReader(store, verify=True)
    with scratch_folder() as folder:
        for name, checksum in store.manifest.files.items():
            if name.startswith(f"{SPEC}/"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(reader.read(name, 0, checksum.size))
        try:
            return read_spec(folder / SPEC)
        except SpecError as error:
            raise SpecError(str(error).replace(str(folder), store.snapshot.name)) from None
