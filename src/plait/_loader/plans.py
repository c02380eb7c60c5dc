"""The planner, bound to a dataset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from plait._core.errors import SpecError, show
from plait._core.ragged import Ragged
from plait._dataset import Dataset
from plait._plan import Footprints, Settings, check_limits, plan_epoch, shared_keys
from plait._spec.batching import content_keys, footprints, varies_by_epoch


class Plans:
    """Each epoch's batches, as rows of indices into the dataset. Refuses at once what would fail in any epoch."""

    def __init__(self, data: Dataset, settings: Settings, distinct: bool | str | Sequence[str]) -> None:
        self.data, self.settings, self.distinct = data, settings, _field_names(distinct)
        self._shared: Ragged | None = None
        self._fixed: Footprints | None = None
        self._latest: tuple[int, Ragged] | None = None
        self._fingerprinted: tuple[int, str] | None = None
        if self.distinct:
            names = None if isinstance(self.distinct, bool) else self.distinct
            self._shared = shared_keys(content_keys(data._spec_as_stored, data._columns, data._rows, names))
        self._check()

    def of(self, epoch: int) -> Ragged:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._plan(self.settings, epoch)
        return self._latest[1]

    def fingerprint(self, epoch: int) -> str:
        """Of the records in each of the epoch's batches."""
        if self._fingerprinted is None or self._fingerprinted[0] != epoch:
            plan, digest = self.of(epoch), xxhash.xxh3_128()
            for numbers in (self.data._rows, plan.values, plan.offsets):
                digest.update(np.ascontiguousarray(numbers, "<i8").data)
            self._fingerprinted = epoch, digest.hexdigest()
        return self._fingerprinted[1]

    def count(self, epoch: int) -> int:
        """The number of batches."""
        size, records = self.settings.batch_size, len(self.data)
        if size is None or self.distinct:
            return len(self.of(epoch))
        return records // size if self.settings.drop_last else -(-records // size)

    def without_dropping(self, epoch: int) -> Ragged:
        return self._plan(replace(self.settings, drop_last=False), epoch) if self.settings.drop_last else self.of(epoch)

    def _plan(self, settings: Settings, epoch: int) -> Ragged:
        lengths = self._fixed or (self._footprints(epoch) if settings.needs_lengths else {})
        return plan_epoch(len(self.data), lengths, settings, epoch, self._shared)

    def _footprints(self, epoch: int | None, count: int | None = None) -> Footprints:
        data = self.data
        return footprints(data._spec_as_stored, data._columns, data._rows[:count], epoch=epoch, seed=self.settings.seed)

    def _check(self) -> None:
        settings, streams = self.settings, self._footprints(0, count=1).values()
        if settings.needs_lengths and not streams:
            raise SpecError("The spec has no stream, so there are no lengths to go by. Pass batch_size alone.")
        if not settings.max_tokens and not any(each.packed and (each.width or each.max_rows) for each in streams):
            return
        varies = varies_by_epoch(self.data._spec_as_stored)
        worst = self._footprints(None if varies else 0)
        in_order = not (settings.shuffle or settings.group_by_length or self.distinct)
        check_limits(
            worst, self.data._rows, max_tokens=settings.max_tokens, batch_size=settings.batch_size, in_order=in_order
        )
        if settings.needs_lengths and not varies:
            self._fixed = worst


def _field_names(distinct: bool | str | Sequence[str]) -> bool | list[str]:
    if isinstance(distinct, bool):
        return distinct
    names = [distinct] if isinstance(distinct, str) else distinct
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise SpecError(f"distinct must be True, False or names of fields, not {show(distinct)}.")
    return sorted(set(names)) or False
