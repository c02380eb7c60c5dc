"""The records of one store."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np

from plait._core.errors import SpecError
from plait._core.notes import NoteCounts
from plait._core.ragged import Array
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.summary import Summary
from plait._data.store.manifest import Manifest
from plait._data.store.store import Store
from plait._encoding.spec import Spec, saving
from plait._encoding.spec.custom_probe import Probe, probe_layout

SPEC, LISTING, ROWS = "spec", "skipped.jsonl", "/record.rows"
SAVED = "/saved"  # starts the names of the arrays that only a saved view has


class Stored(RecordSet):
    """A record's number is its stored row. It pickles by path."""

    def __init__(self, store: Store, spec: Spec | None = None, input_fingerprint: str | None = None) -> None:
        about = store.manifest.about
        self.stores, self.arrays, self.folder = (store,), store.arrays, store.folder
        self.spec = spec or _stored_spec(store)
        noted = list(NoteCounts(about.get("noted", ())))
        self._summary = Summary(**about["summary"], _listing=store.mapped(LISTING), _all_notes=noted)
        self.usable = store.arrays[ROWS]
        self.count = self.source_count = len(self.usable) + self._summary.skipped
        self.date, self.added, self.per_label = about.get("date"), {}, {}
        # The stores of earlier releases name none.
        self.input_fingerprint = input_fingerprint or about.get("input", about["fingerprints"]["data"])

    def __reduce__(self) -> tuple[object, ...]:
        return _reopened, (type(self), self.stores[0], probe_layout(self.compiled, self.arrays))

    def locate(self, numbers: Array) -> Array:
        return numbers

    def origins(self) -> Array:
        return np.arange(self.count)

    def summary(self) -> Summary:
        return self._summary

    def fingerprints_on(self, manifest_of: Callable[[Store], Manifest]) -> dict[str, str]:
        return manifest_of(self.stores[0]).about["fingerprints"]


def _reopened(kind: type[Stored], store: Store, probe: Probe) -> Stored:
    """Unpickling the `probe` has imported the classes of the user's fields, which the store's spec needs."""
    records = kind(store)
    if difference := probe.difference(probe_layout(records.compiled, records.arrays)):
        raise SpecError(f"{difference}.")
    return records


def _stored_spec(store: Store) -> Spec:
    store.verify(f"{SPEC}/")
    return read_spec(store.snapshot / SPEC)


def read_spec(folder: Path) -> Spec:
    """Load a saved spec with its tokenizers' definitions, since the spec may outlive the store's files."""
    spec = Spec.from_pretrained(folder)
    for tokenizer in saving.describe(spec._compiled.declaration._asdict())[1]:
        tokenizer.source = tokenizer.definition
    return spec
