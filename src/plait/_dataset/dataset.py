"""A prepared dataset, and `load`."""

from __future__ import annotations

import os
from pathlib import Path

from plait._core.columns import Columns
from plait._core.notes import Tally
from plait._core.options import suggests_options
from plait._core.ragged import Array
from plait._dataset.succession import Predecessor
from plait._dataset.summary import Summary
from plait._spec import Spec
from plait._store.store import Store, open_store

SPEC, LISTING, ROWS = "spec", "skipped.jsonl", "/record.rows"


class Dataset:
    """Tokenized records, memory-mapped, for a `Loader`. It comes from `prepare` or `load`, and pickles by path."""

    def __init__(self, store: Store, spec: Spec | None = None) -> None:
        about = store.manifest.about
        self._store = store
        self._spec = spec or _stored_spec(store)
        self._spec_as_stored = self._spec._in_revision(about.get("revision", 1))  # the one that lays its columns out
        noted = list(Tally(about.get("noted", ())))
        self._summary = Summary(**about["summary"], _listing=store.mapped(LISTING), _noted=noted)
        self._columns: Columns = store.columns
        self._rows: Array = store.columns[ROWS]  # each usable record's number in the source
        self._total: int = len(self._rows) + self._summary.skipped
        self._fingerprints: dict[str, str] = about["fingerprints"]
        self._predecessor: Predecessor | None = about.get("predecessor")
        self._date: str | None = about.get("date")  # the day that a chat template printed, unless that was pinned

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def summary(self) -> Summary:
        return self._summary

    @property
    def path(self) -> Path:
        """The store's folder, which `load` opens."""
        return self._store.folder

    def __len__(self) -> int:
        """The number of records that a loader delivers: all but the skipped ones."""
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<plait.Dataset of {self.summary}, in {self.path}>"

    def __reduce__(self) -> tuple[object, ...]:
        return Dataset, (self._store,)


@suggests_options
def load(path: str | os.PathLike[str], *, verify: bool = False) -> Dataset:
    """Open the store that `prepare` wrote to `path`. That takes the same time for a store of any size.

    Missing and shortened files are always noticed. `verify=True` also reads every byte and checks the checksums.
    """
    store = open_store(Path(path).expanduser().absolute())
    if verify:
        store.verify()
    return Dataset(store)


def _stored_spec(store: Store) -> Spec:
    store.verify(f"{SPEC}/")
    spec = Spec.from_pretrained(store.edition / SPEC)
    spec._hold_tokenizers()  # the spec may outlive the dataset, and so the files
    return spec
