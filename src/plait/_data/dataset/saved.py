"""The records of a store that `Dataset.save` wrote, and what it holds beyond one that `prepare` wrote."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, offsets_of
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.stored import SAVED, Stored
from plait._data.store.joining import StreamedArray, in_blocks, row_bytes
from plait._data.store.manifest import Manifest
from plait._data.store.paged import PagedArray
from plait._data.store.store import Store
from plait._encoding.spec import Spec
from plait._encoding.spec.added import Added, AddedName, AddedValues
from plait._encoding.spec.label_values import LabelValues, PerLabel, ValuePiece

_ORIGINS, _SPLIT_KEYS = f"{SAVED}.origins", f"{SAVED}.split_keys"


class SavedView(Stored):
    """It answers as the view did that it was written from."""

    def __init__(self, store: Store, spec: Spec | None = None) -> None:
        super().__init__(store, spec)
        self.source_count = store.manifest.about["saved"]["source_count"]
        self.added, self.per_label = values_in(store.manifest, store.arrays)

    def origins(self) -> Array:
        return self.arrays[_ORIGINS].copy()

    def split_keys(self, numbers: Array) -> Array:
        return self.arrays[_SPLIT_KEYS].take(numbers)


def values_in(manifest: Manifest, arrays: Arrays) -> tuple[Added, PerLabel]:
    """Return a store's added values, and those for each label. A store that `prepare` wrote has none."""
    added, per_label = {}, {}
    for number, entry in enumerate(listed_values(manifest)):
        path, name = _path(number), AddedName(entry["group"], entry["name"])
        values, offsets = arrays[f"{path}.values"], arrays[f"{path}.offsets"]
        if entry["per"] == "label":
            spans = arrays[f"{path}.spans"]
            per_label[name] = LabelValues(entry["stream"], [ValuePiece(values)], spans, offsets, entry["lacks_firsts"])
        else:
            added[name] = AddedValues(values, arrays[f"{path}.present"], offsets)
    return added, per_label


def read_values(manifest: Manifest, arrays: Mapping[str, PagedArray], start: int, stop: int) -> tuple[Added, PerLabel]:
    """Do as `values_in` for a run of records, and read only what is theirs."""
    own = {}
    for number, entry in enumerate(listed_values(manifest)):
        path = _path(number)
        offsets = arrays[f"{path}.offsets"].between(start, stop + 1)
        first, end = int(offsets[0]), int(offsets[-1])
        own[f"{path}.offsets"] = offsets - first
        if entry["per"] == "label":
            _, starts, counts = arrays[f"{path}.spans"].between(first, end).T
            own[f"{path}.values"] = arrays[f"{path}.values"].gather(starts, np.maximum(counts, 0))
            own[f"{path}.spans"] = _spans_of_one_piece(counts)
        else:
            own |= {name: arrays[name].between(first, end) for name in (f"{path}.values", f"{path}.present")}
    return values_in(manifest, own)


def listed_values(manifest: Manifest) -> list[dict[str, Any]]:
    return manifest.about.get("saved", {}).get("values", [])


def value_arrays(manifest: Manifest) -> list[str]:
    """Name the array that holds the numbers of each of the `listed_values`."""
    return [f"{_path(number)}.values" for number in range(len(listed_values(manifest)))]


def about_view(records: RecordSet) -> dict[str, Any]:
    """Return what `SavedView` reads from the manifest."""
    values: list[dict[str, Any]] = [name._asdict() | {"per": None} for name in records.added]
    for name, own in records.per_label.items():
        values.append(name._asdict() | {"per": "label", "stream": own.stream, "lacks_firsts": own.lacks_firsts})
    return {"source_count": records.source_count, "values": values}


def arrays_of_view(records: RecordSet) -> dict[str, StreamedArray]:
    """Return the arrays that `SavedView` reads."""
    arrays = {_ORIGINS: records.origins(), _SPLIT_KEYS: records.split_keys(np.arange(records.count))}
    for number, added in enumerate(records.added.values()):
        path = _path(number)
        arrays |= {f"{path}.values": added.values, f"{path}.present": added.present, f"{path}.offsets": added.offsets}
    streamed = {name: StreamedArray.of(values) for name, values in arrays.items()}
    for number, values in enumerate(records.per_label.values(), len(records.added)):
        streamed |= _in_one_piece(_path(number), values)
    return streamed


def _in_one_piece(path: str, values: LabelValues) -> dict[str, StreamedArray]:
    """Stream the values that these records use, in the records' order."""
    counts = np.maximum(values.counts, 0)
    runs = in_blocks(counts * row_bytes(values.dtype, values.shape))
    blocks = (values.gather(np.arange(run.start, run.stop), counts[run]) for run in runs)
    return {
        f"{path}.values": StreamedArray(values.dtype, (int(counts.sum()), *values.shape), blocks),
        f"{path}.spans": StreamedArray.of(_spans_of_one_piece(values.counts)),
        f"{path}.offsets": StreamedArray.of(values.offsets),
    }


def _spans_of_one_piece(counts: Array) -> Array:
    """Return the `LabelValues.spans` of sequences whose values lie end to end. A count of -1 takes no room."""
    return np.stack([np.zeros_like(counts), offsets_of(np.maximum(counts, 0))[:-1], counts], axis=1)


def _path(number: int) -> str:
    return f"{SAVED}/{number}"
