"""The planner, bound to a dataset."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from plait._core.footprint import DistinctFootprint
from plait._core.hashing import array_fingerprint
from plait._core.ragged import Array, Ragged
from plait._core.randomness import Epoch
from plait._data.dataset import RecordSet
from plait._data.dataset.families import families_of_rows
from plait._encoding.spec.sharing import require_free_shapes
from plait._loading.planner import Footprints, Settings, check_limits, shared_keys
from plait._loading.planner.bundles import Bundles, bundle
from plait._loading.planner.limits import require_lengths
from plait._loading.planner.planner import plan_epoch


class Plans:
    """Each epoch's batches, as lists of the dataset's rows. Refuses at once what would fail in any epoch."""

    first_row = 0  # the row that a filler is made from

    def __init__(self, records: RecordSet, settings: Settings, distinct: bool | list[str]) -> None:
        self.records, self.settings, self.distinct = records, settings, distinct
        self._keys: Ragged | None = None
        self._fixed: Footprints | None = None  # set if every epoch's rows have the same lengths
        self._latest_bundles: Bundles | None = None
        self._latest: tuple[int, Ragged] | None = None
        self._fingerprinted: tuple[int, str] | None = None
        if distinct:
            self._keys = self._index_keys(records.distinct_keys(None if isinstance(distinct, bool) else distinct))
        self._check()

    @property
    def has_even_epochs(self) -> bool:
        """Whether all epochs are sure to have the same number of batches."""
        return self.settings.batch_size is not None and not self.distinct

    def rows_in(self, epoch: int) -> int:
        return len(self.records.row_records)

    def progress(self, epoch: int, delivered: Array) -> tuple[Array, int]:
        """Return how much of the epoch these counts of delivered rows are, and how much the whole epoch is."""
        return delivered, len(self.of(epoch).values)

    def of(self, epoch: int) -> Ragged:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._plan(self.settings, epoch)
        return self._latest[1]

    def fingerprint(self, epoch: int) -> str:
        """Hash the records in each of the epoch's batches."""
        if self._fingerprinted is None or self._fingerprinted[0] != epoch:
            plan = self.of(epoch)
            self._fingerprinted = epoch, array_fingerprint(self.records.row_records, plan.values, plan.offsets)
        return self._fingerprinted[1]

    def count(self, epoch: int) -> int:
        """Count the epoch's batches."""
        size, rows = self.settings.batch_size, self.rows_in(epoch)
        if size is None or self.distinct:
            return len(self.of(epoch))
        return rows // size if self.settings.drop_last else -(-rows // size)

    def without_dropping(self, epoch: int) -> Ragged:
        return self._plan(replace(self.settings, drop_last=False), epoch) if self.settings.drop_last else self.of(epoch)

    def _plan(self, settings: Settings, epoch: int) -> Ragged:
        if settings.count == "distinct":
            bundles = self._bundles(epoch)
            keys = self._keys and self._keys.take(bundles.first_rows)
            return bundles.rows_of(plan_epoch(len(bundles), bundles.footprints, settings, epoch, keys))
        lengths = self._fixed or (self._footprints(epoch) if settings.needs_lengths else {})
        return plan_epoch(self.rows_in(epoch), lengths, settings, epoch, self._keys)

    def _bundles(self, epoch: int) -> Bundles:
        records, settings = self.records, self.settings
        if self._latest_bundles is None or records.compiled.varies:
            footprint = self._distinct_footprint(slice(None), epoch)
            self._latest_bundles = bundle(footprint, records.row_records, self._families, settings.max_tokens or 0)
        return self._latest_bundles

    def _distinct_footprint(self, rows: Array | slice, epoch: Epoch | None) -> DistinctFootprint:
        """Finding it reads the members' tokens, so that is done once unless epochs differ."""
        if self.records.compiled.varies:
            return self.records.distinct_footprint(rows, epoch=epoch, seed=self.settings.seed)
        return self._fixed_distinct.take(rows)

    @cached_property
    def _fixed_distinct(self) -> DistinctFootprint:
        return self.records.distinct_footprint(slice(None), epoch=0, seed=self.settings.seed)

    @cached_property
    def _families(self) -> Array | None:
        return families_of_rows(self.records, self.settings.together) if self.settings.together else None

    def _index_keys(self, keys: Ragged) -> Ragged:
        return shared_keys(keys)

    def _footprints(self, epoch: int | None, count: int | None = None) -> Footprints:
        return self.records.footprints(slice(count), epoch=epoch, seed=self.settings.seed)

    def _check(self) -> None:
        settings, first = self.settings, self._footprints(0, count=1)
        require_lengths(first, settings)
        streams = first.values()
        if not settings.max_tokens and not any(each.packed and (each.width or each.max_rows) for each in streams):
            return
        if settings.count == "distinct":
            require_free_shapes(self.records.compiled)
            self._check_limits(self._distinct_footprint(slice(None), None).as_packed())
            return
        varies = self.records.compiled.varies
        worst = self._footprints(None if varies else 0)
        self._check_limits(worst)
        if settings.needs_lengths and not varies:
            self._fixed = worst

    def _check_limits(self, worst: Footprints) -> None:
        in_order = not (self.settings.shuffle or self.settings.group_by_length or self.distinct)
        check_limits(worst, self.records.row_records, self.settings, "neighbours" if in_order else "others")
