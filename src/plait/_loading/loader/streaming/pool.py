"""One rank's rows for one plan in one round, and their batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Origin
from plait._core.orders import interleaved, random_order
from plait._core.ragged import Array, Ragged, offsets_of, owners
from plait._data.dataset.families import families_of_rows
from plait._data.streaming.joined import JoinedSlices
from plait._data.streaming.shards import Shards
from plait._encoding.spec.assembling import with_record_names
from plait._encoding.spec.batch import Batch
from plait._loading.loader.streaming.held import Drawn
from plait._loading.loader.streaming.workers import Workers
from plait._loading.planner import Footprints, Settings, check_limits, shared_keys, split_batches
from plait._loading.planner.bundles import bundle
from plait._loading.planner.limits import require_lengths
from plait._loading.planner.planner import plan_mixed


class PlanOptions(NamedTuple):
    """Some datasets that share batches, by their numbers in the mix, and the loader's options for them."""

    datasets: Sequence[int]
    shards: Shards  # of the first, whose spec is that of all
    settings: Settings
    distinct: bool | list[str]


class Pool:
    """Its arrays have an entry for each row. A plan lists those entries' indices.

    Attributes:
        datasets, places, laps, amounts: Each row's dataset by its number in the mix, and what `Drawn` says of it.
    """

    def __init__(self, options: PlanOptions, drawn: Sequence[Drawn], before: Pool | None) -> None:
        self._options, self._sizes = options, [len(each.rows) for each in drawn]
        self.datasets = np.repeat(options.datasets, self._sizes)
        self.places, self.laps, self.amounts = (
            np.concatenate([getattr(each, name) for each in drawn]) for name in ("places", "laps", "amounts")
        )
        held = [one for each in drawn for one in each.slices]
        self._slices = list({id(each.encoded): each for each in held}.values())  # one slice may come in several laps
        if not len(self):
            return
        encoded = [each.encoded for each in self._slices]
        joined = before._records if before else None  # a block lasts for many rounds, and is joined once
        if joined is None or list(map(id, joined.slices)) != list(map(id, encoded)):
            joined = JoinedSlices(options.shards, encoded)
        self._records: JoinedSlices = joined
        number_of = {id(each): number for number, each in enumerate(encoded)}
        firsts = offsets_of([len(each.slices) for each in drawn])
        numbers = np.concatenate([each.numbers + first for each, first in zip(drawn, firsts, strict=False)])
        self._slice_of = np.array([number_of[id(each.encoded)] for each in held])[numbers]
        first_rows = self._records.row_records.searchsorted(self._records.firsts)
        self._rows = first_rows[self._slice_of] + np.concatenate([each.rows for each in drawn])

    def __len__(self) -> int:
        return len(self.places)

    def plan(self, round_key: int, *, is_last: bool) -> tuple[Ragged, Array]:
        """Return the batches, and the rows that `drop_last` leaves out. Any other rows wait for the next round.

        Unless the pool `is_last`, those are the rows of its emptiest batch, which the next pool can fill up.
        """
        settings, nothing = self._options.settings, np.zeros(0, np.int64)
        if not len(self):
            return Ragged.from_lengths(nothing, []), nothing
        batches, fullness = self._all_batches(replace(settings, drop_last=False), round_key)
        is_kept = np.ones(len(batches), np.bool_)
        if not is_last and len(batches) > 1:
            emptiest = len(batches) - 1 - int(fullness[::-1].argmin())
            if settings.batch_size:
                is_kept[emptiest] = fullness[emptiest] == settings.batch_size
            else:  # a row that fits with no other must not wait for ever
                is_kept[emptiest] = np.isin(offsets_of(self._sizes)[:-1], batches[emptiest]).any()
        if not (settings.drop_last and settings.batch_size):
            return batches.take(np.flatnonzero(is_kept)), nothing
        is_short = batches.lengths < settings.batch_size
        dropped = nothing if is_last else batches.take(np.flatnonzero(is_kept & is_short)).values
        return batches.take(np.flatnonzero(~is_short)), dropped

    def amounts_in(self, batches: Ragged, dataset_count: int) -> Array:
        """Return how much each batch holds of each dataset."""
        cells = owners(batches.lengths) * dataset_count + self.datasets[batches.values]
        sums = np.bincount(cells, self.amounts[batches.values], len(batches) * dataset_count)
        return sums.astype(np.int64).reshape(len(batches), dataset_count)

    def batches(self, plan: Ragged, names: Sequence[str] | None, workers: Workers, **options: Any) -> Iterator[Batch]:
        """Yield the batches of a plan. Each row draws as in the epoch that has its lap's number."""
        if not len(plan):
            return
        rows, slices = self._rows[plan.values], self._slice_of[plan.values]
        records = self._records.row_records[rows] - self._records.firsts[slices]
        numbers = np.concatenate([each.numbers for each in self._slices])[self._records.row_records[rows]]
        finders = [each.encoded.origins for each in self._slices]
        datasets = None if names is None else np.array(names, object)[self.datasets[plan.values]]
        laps, first = self._laps_of(plan.values), self._options.datasets[0]
        batches = workers.batches(first, self._records, Ragged(rows, plan.offsets), epoch=laps, **options)
        batches = with_record_names(batches, lambda row: _origins(finders, slices[[row]], records[[row]])[0])
        for batch, (start, stop) in zip(batches, pairwise(plan.offsets.tolist()), strict=True):
            info = batch.info
            info.records = numbers[start:stop].copy()
            info._origins = partial(_origins, finders, slices[start:stop], records[start:stop])
            if datasets is not None:
                info.datasets = datasets[start:stop].tolist()
            yield batch

    def _all_batches(self, settings: Settings, round_key: int) -> tuple[Ragged, Array]:
        """Plan every row. Return the batches, and how full each is."""
        order, records, names = self._order(settings, round_key), self._records, self._options.distinct
        laps, bundles, copies = self._laps_of(order), None, None
        if settings.count == "distinct":
            footprint = records.distinct_footprint(self._rows[order], epoch=laps, seed=settings.seed)
            self._check(footprint.as_packed(), order)
            bundles = bundle(footprint, *self._kinship(order), settings.max_tokens or 0)
            footprints, leaders = bundles.footprints, order[bundles.first_rows]
        else:
            footprints, leaders = records.footprints(self._rows[order], epoch=laps, seed=settings.seed), order
            require_lengths(footprints, settings)
            self._check(footprints, order)
            copies = self._copies()[order] if settings.group_by_length else None
        shared = None
        if names:
            keys = records.distinct_keys(None if isinstance(names, bool) else names)
            shared = shared_keys(keys.take(self._rows[leaders]))
        batches = plan_mixed(
            len(leaders),
            footprints,
            settings,
            round_key,
            shared=shared,
            copies=copies,
            is_one_dataset=len(self._sizes) == 1,
        )
        if settings.shuffle and settings.max_tokens and not settings.group_by_length:
            batches = batches.take(random_order(len(batches), settings.key(round_key, "batches")))
        fullness = batches.lengths
        if settings.max_tokens:
            tokens = sum(stream.tokens.astype(np.int64) for stream in footprints.values())
            fullness = Ragged(np.asarray(tokens)[batches.values], batches.offsets).reduce(np.add)
        batches = batches if bundles is None else bundles.rows_of(batches)
        batches = Ragged(order[batches.values], batches.offsets)
        if not settings.shuffle and len(self._sizes) == 1:  # if the round is cut short, the latest rows wait
            by_age = batches.reduce(np.minimum).argsort()
            return batches.take(by_age), fullness[by_age]
        return batches, fullness

    def _order(self, settings: Settings, round_key: int) -> Array:
        """Return the rows shuffled within each lap, with the datasets interleaved."""
        orders = []
        for number, (start, stop) in enumerate(pairwise(offsets_of(self._sizes).tolist())):
            own = np.arange(start, stop)
            if settings.shuffle:
                own = own[random_order(len(own), settings.key(round_key, "rows", number))]
                own = own[self.laps[own].argsort(kind="stable")]
            orders.append(own)
        bounds = [offsets_of(self.amounts[own]) for own in orders]
        return np.concatenate(orders)[interleaved(bounds, [int(each[-1]) for each in bounds])]

    def _laps_of(self, chosen: Array) -> int | Array:
        laps = self.laps[chosen]
        return int(laps[0]) if (laps == laps[0]).all() else laps

    def _copies(self) -> Array:
        """Count for each row how often it comes before in this pool."""
        order = np.lexsort((self.laps, self._rows))
        rows, copies = self._rows[order], np.empty_like(order)
        copies[order] = np.arange(len(rows)) - rows.searchsorted(rows)
        return copies

    def _kinship(self, order: Array) -> tuple[Array, Array | None]:
        """Number each row's record and its family. Neither spans two laps, or two datasets."""
        records, together, rows = self._records, self._options.settings.together, self._rows[order]
        scopes = self.laps[order] * (self.datasets.max() + 1) + self.datasets[order]
        families = scopes * len(records.row_records) + families_of_rows(records, together)[rows] if together else None
        return scopes * records.count + records.row_records[rows], families

    def _check(self, footprints: Footprints, order: Array) -> None:
        def name_of(index: int) -> str:
            row = order[index : index + 1]
            records = self._records.row_records[self._rows[row]] - self._records.firsts[self._slice_of[row]]
            [origin] = _origins([each.encoded.origins for each in self._slices], self._slice_of[row], records)
            return f"The record in {origin}"

        check_limits(footprints, name_of, self._options.settings, "others")


def with_steps(batches: Ragged, steps: int) -> Ragged:
    """Cut a plan to so many steps, or split its last batches until it has that many. Some may then be empty."""
    if steps <= len(batches):
        return Ragged(batches.values[: batches.offsets[steps]], batches.offsets[: steps + 1])
    if not len(batches):
        return Ragged(batches.values, np.zeros(steps + 1, np.int64))
    offsets = batches.offsets
    can_fill = offsets[-1] - offsets[:-1] >= steps - np.arange(len(batches))
    first = int(np.flatnonzero(can_fill).max(initial=0))
    first = max(min(first, 2 * len(batches) - steps), 0)  # halving several batches is better than shredding one
    return Ragged(batches.values, np.append(offsets[: first + 1], split_batches(offsets[first:], steps - first)))


def _origins(finders: Sequence[Callable[[Array], list[Origin]]], slices: Array, records: Array) -> list[Origin]:
    origins: dict[int, Origin] = {}
    for number in np.unique(slices).tolist():
        own = np.flatnonzero(slices == number)
        origins.update(zip(own.tolist(), finders[number](records[own]), strict=True))
    return [origins[row] for row in range(len(slices))]
