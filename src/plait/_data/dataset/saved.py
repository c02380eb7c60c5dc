"""The records of a store that `Dataset.save` wrote, and what it holds beyond one that `prepare` wrote."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait._core.ragged import Array, offsets_of
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.stored import SAVED, Stored
from plait._data.store.joining import StreamedArray, in_blocks, row_bytes
from plait._data.store.store import Store
from plait._encoding.spec import Spec
from plait._encoding.spec.added import AddedName, AddedValues
from plait._encoding.spec.label_values import LabelValues, ValuePiece

_ORIGINS, _SPLIT_KEYS = f"{SAVED}.origins", f"{SAVED}.split_keys"


class SavedView(Stored):
    """It answers as the view did that it was written from."""

    def __init__(self, store: Store, spec: Spec | None = None) -> None:
        super().__init__(store, spec)
        about, arrays = store.manifest.about["saved"], store.arrays
        self.source_count = about["source_count"]
        added, per_label = {}, {}
        for number, entry in enumerate(about["values"]):
            path, name = _path(number), AddedName(entry["group"], entry["name"])
            values, offsets = arrays[f"{path}.values"], arrays[f"{path}.offsets"]
            if entry["per"] == "label":
                spans = arrays[f"{path}.spans"]
                per_label[name] = LabelValues(
                    entry["stream"], [ValuePiece(values)], spans, offsets, entry["lacks_firsts"]
                )
            else:
                added[name] = AddedValues(values, arrays[f"{path}.present"], offsets)
        self.added, self.per_label = added, per_label

    def origins(self) -> Array:
        return self.arrays[_ORIGINS].copy()

    def split_keys(self, numbers: Array) -> Array:
        return self.arrays[_SPLIT_KEYS].take(numbers)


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
    spans = np.stack([np.zeros_like(counts), offsets_of(counts)[:-1], values.counts], axis=1)
    return {
        f"{path}.values": StreamedArray(values.dtype, (int(counts.sum()), *values.shape), blocks),
        f"{path}.spans": StreamedArray.of(spans),
        f"{path}.offsets": StreamedArray.of(values.offsets),
    }


def _path(number: int) -> str:
    return f"{SAVED}/{number}"
