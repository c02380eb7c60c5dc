"""A prepared dataset, and `concat`."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_one_of, suggests_options
from plait._core.errors import Error, MissingAttribute, SpecError, show, suggest
from plait._core.ragged import Array, Ragged
from plait._data.dataset import views
from plait._data.dataset.concatenation import Concatenation
from plait._data.dataset.label_values import read_per_label
from plait._data.dataset.record_set import NamedDatasets, RecordSet, RowSource
from plait._data.dataset.saved import SavedView
from plait._data.dataset.saving import save
from plait._data.dataset.splitting import held_out
from plait._data.dataset.stored import Stored
from plait._data.dataset.summary import Summary
from plait._data.dataset.values import read_added
from plait._data.store.manifest import SAVED_VERSION
from plait._data.store.store import open_store
from plait._encoding.fields.groups.ids import RECORD_IDS, decode_ids
from plait._encoding.spec import Batch, Spec


class Dataset:
    """Tokenized records, memory-mapped, for a `Loader`. It comes from `prepare` or `load`, and pickles by path.

    Records are numbered from 0, skipped ones included. The methods that return a dataset give a view, which copies no
    tokens and works wherever a dataset does.
    """

    __iter__ = None  # its numbers run past its length, so a loop over data[n] would end too soon: use a Loader

    def __init__(self, records: RecordSet) -> None:
        self._records = records

    @property
    def spec(self) -> Spec:
        return self._records.spec

    @cached_property
    def summary(self) -> Summary:
        return self._records.summary()

    @property
    def path(self) -> Path:
        """The store's folder, which `load` opens. A view has none."""
        if self._records.folder is None:
            raise MissingAttribute(
                "A view has no folder of its own. Give it one with save(path), or load its stores and make it again."
            )
        return self._records.folder

    @property
    def origins(self) -> Array:
        """Each record's number in its file. In a concatenation those run on from one dataset's file to the next."""
        return self._records.origins()

    @cached_property
    def ids(self) -> list[str | None]:
        """Each record's id, for a table that was prepared with `spec.only("group.stream")`."""
        records = self._records
        if RECORD_IDS.text not in records.arrays:
            raise MissingAttribute(
                "Only a table has ids. Prepare it with spec.only('group.stream'), or keep= the id's column."
            )
        return decode_ids(RECORD_IDS.texts(records.arrays, records.locate(np.arange(records.count))))

    def __len__(self) -> int:
        """The number of records that a loader delivers: all but the skipped ones."""
        return len(self._records.usable)

    def __getitem__(self, number: int) -> Batch:
        """Return a batch of that record's rows, as drawn in epoch 0 under seed 0. With torch, it has tensors."""
        rows = self._records.rows_of(np.array([self._records.require_usable(number)]))
        kind = "pt" if importlib.util.find_spec("torch") else "np"
        return next(self._records.batches(Ragged.from_lengths(rows, [len(rows)]), epoch=0, seed=0, return_tensors=kind))

    def lengths(self, stream: str) -> Array:
        """Count each record's tokens in a stream, after its cut and over all its rows, and 0 for a skipped one.

        For a group's stream, such as "passages.text", it is the sum over the members that `data[n]` has.
        """
        records = self._records
        streams = records.footprints(slice(0), epoch=0, seed=0)
        paths = {path.replace("/", "."): path for path in streams}
        if not isinstance(stream, str) or stream not in paths:
            raise SpecError(f"The spec has no stream {show(stream)}. {suggest(stream, paths)}.")
        tokens = records.footprints(slice(None), epoch=0, seed=0)[paths[stream]].tokens
        lengths = np.zeros(records.count, np.int64)
        np.add.at(lengths, records.row_records, tokens.astype(np.int64))
        return lengths

    def select(self, numbers_or_mask: Any) -> Dataset:
        """Return those records, in that order and numbered from 0. Skipped ones are left out.

        short = data.select(data.lengths("query") <= 16)
        """
        return Dataset(views.select(self._records, numbers_or_mask))

    @suggests_options
    def split(
        self, fraction: float, *, seed: int = 0, by: str | Literal[False] | None = None
    ) -> tuple[Dataset, Dataset]:
        """Hold out a random `fraction` of the records, and return the rest and those. Both keep their order.

        Records with the same tokens or the same image stay on one side, and in retrieval those with the same query.

        Args:
            by: Keep together the records that are equal in this stream, value or kept column instead, or with
                "images" in a chat's first image. With False, each record is drawn by its number alone.
        """
        records = self._records
        is_held_out = held_out(records, fraction, seed, by)
        rest, held = (Dataset(views.Selection(records, records.usable[mask])) for mask in (~is_held_out, is_held_out))
        return rest, held

    @suggests_options
    def with_values(
        self,
        values: Mapping[str, Any],
        *,
        group: str | None = None,
        per: Literal["label"] | None = None,
        stream: str | None = None,
    ) -> Dataset:
        """Return a view whose batches also hold these numbers or vectors. They replace a `Value` of the same name.

            data = data.with_values({"reference": plait.collect(loader, log_probs, group="pair")}, group="pair")

        Each is what `collect` gives, or any list, array or tensor with an entry for each record. With `group`, an
        entry has a value for each member.

        Args:
            per: With "label", a record's entry is an array with a value for each of its labels, in order, and the
                entries may come from an iterator. They are kept on disk. A batch has them as [rows, width, ...], at
                the labels' places, and 0 elsewhere. bfloat16 becomes float32 there.
            stream: The stream whose labels are meant, if several have labels and the values were not collected.
        """
        require_per(per, stream)
        if not isinstance(values, Mapping) or not values or not all(isinstance(name, str) and name for name in values):
            raise Error(
                f"with_values takes a mapping of names to values, such as {{'weight': weights}}, not {show(values)}."
            )
        records = self._records
        if per is None:
            return Dataset(views.WithValues(records, read_added(records, values, group), {}))
        return Dataset(views.WithValues(records, {}, read_per_label(records, values, group, stream)))

    def with_spec(self, spec: Spec) -> Dataset:
        """Return the same tokens under a spec that draws or lays them out otherwise. It must need no new tokens."""
        return Dataset(views.WithSpec(self._records, spec))

    @suggests_options
    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Dataset:
        """Write these records and their values as a store of their own, and return it as `load(path)` would.

        It has the same batches and splits, and a loader's state resumes on it. It holds no other record's tokens.
        The call is safe to kill, and to make from every rank at once.

        Args:
            path: A new or an empty folder, or one that holds this very dataset already.
            overwrite: Replace another dataset that `save` wrote there, unless this one reads from it.
        """
        return Dataset(SavedView(save(self._records, path, overwrite=overwrite), self.spec))

    def __repr__(self) -> str:
        folders = list(dict.fromkeys(str(store.folder) for store in self._records.stores))
        place = folders[0] if len(folders) == 1 else f"{len(folders)} stores"
        return f"<plait.Dataset of {self.summary}, {'in' if self._records.folder else 'a view of'} {place}>"

    def __reduce__(self) -> tuple[object, ...]:
        return Dataset, (self._records,)


def require_per(per: object, stream: object) -> None:
    """Check the arguments that `collect` and `with_values` share."""
    require_one_of("per", per, (None, "label"))
    if stream is not None and (per is None or not isinstance(stream, str)):
        raise Error(
            f"stream={show(stream)} must be a stream's name, and goes with per='label'. Mend it or leave it out."
        )


def require_dataset(data: object, argument: str = "data") -> Dataset:
    if isinstance(data, Dataset):
        return data
    records = getattr(data, "_records", None)
    if isinstance(records, RowSource):
        raise SpecError(f"{argument} must be one dataset, not a mix. Use each of the mix's datasets.")
    if isinstance(records, NamedDatasets):
        raise SpecError(f"{argument} must have all its records at hand. Prepare or load it without streaming=True.")
    raise SpecError(f"{argument} must be a prepared dataset, not {show(data)}. Pass it through plait.prepare first.")


def load_store(path: str | os.PathLike[str], *, verify: bool | None = None) -> Dataset:
    store = open_store(Path(path).expanduser().absolute())
    if store.is_small if verify is None else verify:
        store.verify()
    return Dataset(SavedView(store) if store.manifest.version == SAVED_VERSION else Stored(store))


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Join datasets of one spec, one after another. Their records' numbers run on, and no token is copied."""
    pieces = list(datasets) if isinstance(datasets, Iterable) and not isinstance(datasets, str | Mapping) else []
    if not pieces:
        raise SpecError(f"concat takes a list of prepared datasets, as in concat([a, b]), not {show(datasets)}.")
    return Dataset(Concatenation([require_dataset(data, "Each item")._records for data in pieces]))
