"""Datasets over another one: some of its records, more values, or another spec. None copies a token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from plait._core.arrays import IS_CUT
from plait._core.errors import Error, SpecError, show
from plait._core.hashing import array_fingerprint, fingerprint
from plait._core.ragged import Array
from plait._data.dataset.label_values import check_per_label
from plait._data.dataset.record_set import NoSuchRecord, RecordSet
from plait._data.dataset.summary import Summary
from plait._data.dataset.values import check_added
from plait._data.store.manifest import Manifest
from plait._data.store.store import Store
from plait._encoding.spec import Spec
from plait._encoding.spec.added import Added
from plait._encoding.spec.classes import classes_held, with_classes
from plait._encoding.spec.declaration import difference
from plait._encoding.spec.label_values import PerLabel
from plait._encoding.spec.rows import PlanRows
from plait._encoding.spec.spec import as_spec


class View(RecordSet):
    """The same as `inner`, until a subclass says otherwise. It pickles as the arguments that made it."""

    def __init__(self, inner: RecordSet, *arguments: Any) -> None:
        self._inner, self._arguments = inner, arguments
        self.spec, self.date = inner.spec, inner.date
        self.stores, self.arrays, self.added = inner.stores, inner.arrays, inner.added
        self.count, self.source_count, self.usable = inner.count, inner.source_count, inner.usable
        self.per_label, self.input_fingerprint = inner.per_label, inner.input_fingerprint

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._inner, *self._arguments)

    def locate(self, numbers: Array) -> Array:
        return self._inner.locate(numbers)

    def split_keys(self, numbers: Array) -> Array:
        return self._inner.split_keys(numbers)

    def origins(self) -> Array:
        return self._inner.origins()

    def summary(self) -> Summary:
        return self._inner.summary()

    def fingerprints_on(self, manifest_of: Callable[[Store], Manifest]) -> dict[str, str]:
        return self._inner.fingerprints_on(manifest_of)


class Selection(View):
    """The usable records `chosen`, numbered from 0 in that order."""

    def __init__(self, inner: RecordSet, chosen: Array) -> None:
        super().__init__(inner, chosen)
        self._chosen, self.count, self.usable = chosen, len(chosen), np.arange(len(chosen))
        self.added = {name: values.take(chosen) for name, values in inner.added.items()}
        self.per_label = {name: values.take(chosen) for name, values in inner.per_label.items()}
        self.input_fingerprint = fingerprint(inner.input_fingerprint, "select", array_fingerprint(chosen))

    def fingerprints_on(self, manifest_of: Callable[[Store], Manifest]) -> dict[str, str]:
        inner = self._inner.fingerprints_on(manifest_of)
        return inner | {"data": fingerprint(inner["data"], "select", array_fingerprint(self._chosen))}

    def locate(self, numbers: Array) -> Array:
        return self._inner.locate(self._chosen.take(numbers))

    def split_keys(self, numbers: Array) -> Array:
        return self._inner.split_keys(self._chosen.take(numbers))

    def origins(self) -> Array:
        return self._inner.origins()[self._chosen]

    def summary(self) -> Summary:
        """A store counts its notes and keeps only their first records, so a selection has none."""
        cut = int(np.count_nonzero(self.arrays[IS_CUT].take(self._inner.locate(self._chosen))))
        return Summary(self.count - cut, cut, 0, 0, {}, _listing=np.zeros(0, np.uint8))


def select(inner: RecordSet, wanted: Any) -> Selection:
    """Make a selection from a user's numbers or mask."""
    numbers = np.asarray(wanted.cpu() if hasattr(wanted, "cpu") else wanted)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "biu"):
        raise Error(f"select takes a list of records' numbers, or a mask of True and False, not {show(wanted)}.")
    if numbers.dtype.kind == "b":
        if len(numbers) != inner.count:
            raise Error(
                f"The mask has {len(numbers):,} entries, and the dataset {inner.count:,} records, skipped ones "
                "included. Give one for each, as lengths() and collect do."
            )
        numbers = numbers.nonzero()[0]
    numbers = numbers.astype(np.int64)
    if len(outside := numbers[(numbers < 0) | (numbers >= inner.count)]):
        raise NoSuchRecord(f"There is no record {outside[0]}. Records count from 0, and there are {inner.count:,}.")
    numbers = numbers[inner.are_usable(numbers)]
    if not len(numbers):
        raise Error("The selection has no usable record. Choose at least one: the numbers count skipped records too.")
    return Selection(inner, numbers)


class WithValues(View):
    """More values. A loader's state knows only their names, since computing them again may round otherwise."""

    def __init__(self, inner: RecordSet, added: Added, per_label: PerLabel) -> None:
        super().__init__(inner, added, per_label)
        self.added = {name: each for name, each in {**inner.added, **added}.items() if name not in per_label}
        self.per_label = {name: each for name, each in {**inner.per_label, **per_label}.items() if name not in added}
        self._names = sorted(map(str, [*added, *per_label]))
        check_added(self)
        check_per_label(self)

    def fingerprints_on(self, manifest_of: Callable[[Store], Manifest]) -> dict[str, str]:
        inner = self._inner.fingerprints_on(manifest_of)
        return inner | {"data": fingerprint(inner["data"], "values", self._names)}


class WithSpec(View):
    """Another spec. It has the fingerprints that `prepare` would give the same input under that spec."""

    def __init__(self, inner: RecordSet, spec: Spec) -> None:
        super().__init__(inner, spec)
        if not isinstance(spec, Spec):
            raise SpecError(f"spec must be a plait.Spec, not {show(spec)}.")
        compiled = with_classes(spec._compiled, classes_held(inner.spec.fields))
        if found := difference(inner.compiled.declaration.stored_options(), compiled.declaration.stored_options()):
            raise SpecError(f"The new spec needs new tokens: {found}. Prepare the source with it.")
        self.spec = spec if compiled is spec._compiled else as_spec(compiled)
        check_added(self)
        check_per_label(self)

    def fingerprints_on(self, manifest_of: Callable[[Store], Manifest]) -> dict[str, str]:
        return self._inner.fingerprints_on(manifest_of) | {"spec": self.compiled.declaration.fingerprint()}


class Spread(View):
    """A loader's own view, in which each member of the usable records marked in `is_spread` is a row."""

    def __init__(self, inner: RecordSet, is_spread: Array) -> None:
        super().__init__(inner, is_spread)
        assert self.compiled.spread is not None
        self.group = self.compiled.spread
        _, members = self.group.candidates.of_records(self.arrays, self.locate(self.usable))
        self.row_counts = np.where(is_spread, np.maximum(members, 1), 1)
        self._is_one_member = (is_spread & (members > 0)).repeat(self.row_counts)

    def find(self, rows: Array | slice) -> PlanRows:
        found = super().find(rows)
        assert found.windows is not None
        return replace(found, members=np.where(self._is_one_member[rows], found.windows, -1))
