"""The slices that a rank holds, and drawing rows from them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from plait._core.arrays import RECORD_KEYS
from plait._core.errors import Error
from plait._core.hashing import array_fingerprint
from plait._core.orders import random_order
from plait._core.ragged import Array, owners, ranges
from plait._core.randomness import hash_with, salt
from plait._data.dataset.families import families_of_rows, family_keys, family_names
from plait._data.dataset.summary import Skipped, Summary
from plait._data.mix.cycle import count_tokens
from plait._data.streaming.joined import JoinedSlices, summary_of
from plait._data.streaming.shards import EncodedSlice, Shards
from plait._loading.loader.streaming.ledger import Account, Measure, SliceReport
from plait._loading.loader.streaming.reading import SectionName, SliceName, SliceReader
from plait._loading.planner import Settings
from plait._loading.planner.bundles import bundle

_NOTHING = SliceReport(0, 0, 0, 0, True, Summary(0, 0, 0, 0, {}, np.zeros(0, np.uint8)))


class HeldSlice:
    """A slice's rows in one lap, record by record in a keyed order. A saved state counts on that order.

    Attributes:
        identity: A hash of where the slice is in its dataset.
        numbers: Each record's number in its dataset or, where that is not known, a hash of its place.
        skipped: Lists its skipped records under those numbers.
        rows: The row at each place of that order. The other arrays are by place too.
        turns: When a row is drawn, from 0 to 1. Rows that should share a batch have the same turn.
        amounts: What each row counts for, by each `Measure`.
    """

    def __init__(
        self, shards: Shards, encoded: EncodedSlice, identity: np.uint64, seed: int, lap: int, settings: Settings
    ) -> None:
        self.encoded, self.identity = encoded, identity
        records = JoinedSlices(shards, [encoded])
        self.numbers = np.arange(records.count) + (encoded.first_record or 0)
        if encoded.first_record is None:
            self.numbers = (hash_with(self.numbers, identity) >> np.uint64(1)).astype(np.int64)
        self.skipped = partial(_skipped, encoded.skipped, self.numbers)
        count, lap_key = len(records.usable), salt(seed, lap, int(identity))
        order = random_order(count, lap_key) if settings.shuffle else np.arange(count)
        self.rows = order if records.row_counts is None else records.rows_of(records.usable[order])
        self.digest = int(array_fingerprint(records.arrays[RECORD_KEYS], records.row_records)[:15], 16)
        tokens = np.maximum(count_tokens(records, self.rows, lap, settings.seed), 1)
        self.amounts = {"rows": np.ones_like(tokens), "tokens": tokens, "distinct": tokens}
        places = np.arange(len(self.rows))
        if settings.count == "distinct" and count:
            self.amounts["distinct"] = _distinct_tokens(records, lap, settings)[self.rows]
            numbers = records.row_records[self.rows]
            places = np.maximum.accumulate(np.where(np.diff(numbers, prepend=-1), places, 0))
        self.turns = (places + _fractions(lap_key)) / max(len(places), 1)
        if settings.shuffle and count and settings.together in family_names(records):
            # By the family's own key, so that its records in all of a block's slices are drawn at once.
            families = hash_with(family_keys(records, str(settings.together)), salt(settings.seed, lap))
            self.turns = _fractions(families)[records.usable.searchsorted(records.row_records[self.rows])]


def _skipped(listing: Callable[[], Sequence[Skipped]], numbers: Array) -> list[Skipped]:
    return [each if each.number is None else each._replace(number=int(numbers[each.number])) for each in listing()]


def _fractions(keys: Array | np.uint64) -> Array:
    return np.asarray(keys >> np.uint64(11)) / 2**53


def _distinct_tokens(records: JoinedSlices, lap: int, settings: Settings) -> Array:
    """Give each row an equal part of the distinct tokens of its record, or of its family."""
    footprint = records.distinct_footprint(slice(None), epoch=lap, seed=settings.seed)
    bundles = bundle(footprint, records.row_records, families_of_rows(records, settings.together), sys.maxsize // 2)
    tokens, sizes = np.empty_like(footprint.alone), bundles.rows.lengths
    tokens[bundles.rows.values] = np.maximum(bundles.footprint.alone // sizes, 1).repeat(sizes)
    return tokens


class Drawn(NamedTuple):
    """Rows of one dataset, in the order of their turns. The arrays have an entry for each.

    Attributes:
        slices, numbers, rows: The slices that they are from, each row's by its number, and the row within that.
        places: Where each row's flag is in `Account.left.values`.
    """

    slices: Sequence[HeldSlice]
    numbers: Array
    rows: Array
    places: Array
    laps: Array
    amounts: Array


class Holding:
    """What one rank holds of one dataset."""

    def __init__(self, dataset: int, shards: Shards, reader: SliceReader, rank: int, settings: Settings) -> None:
        self._dataset, self._shards, self._reader, self._rank, self._settings = dataset, shards, reader, rank, settings
        self._held: dict[tuple[SliceName, int], HeldSlice] = {}

    def upcoming(self, account: Account, measure: Measure, want: float) -> tuple[list[SliceName], list[SectionName]]:
        """Return the slices to have in memory and the sections to keep open, and forget the other slices.

        After a resume on fewer ranks, one rank has many blocks open. It reads them as it comes to them.
        """
        entries, amounts, total = list[int](), account.amounts_left(measure), 0
        for block in self._blocks(account):
            entries += block
            if total > 2 * want:
                break
            total += int(amounts[block].sum())
        chosen = np.concatenate([account.opened[entries], account.claims[account.next_block(self._rank)]])
        names = self._names(account, chosen)
        kept = zip(names, chosen["lap"].tolist(), strict=True)
        self._held = {key: self._held[key] for key in kept if key in self._held}
        tails = [tail for tail in account.tails if self._rank in tail.holders]
        return names, [self._section(account, tail.shard, tail.section) for tail in tails]

    def report(self, account: Account) -> tuple[list[SliceReport], list[HeldSlice]]:
        """Wait for this rank's next block. Return what the others must know, and the slices with skipped records."""
        entries, reports, skipping = account.claims[account.next_block(self._rank)], [], []
        for name, lap in zip(self._names(account, entries), entries["lap"].tolist(), strict=True):
            if (held := self._slice(account, name, lap)) is None:
                reports.append(_NOTHING)
                continue
            rows, tokens, distinct = (int(amounts.sum()) for amounts in held.amounts.values())
            is_last = self._reader.get(name).is_last
            reports.append(SliceReport(rows, tokens, distinct, held.digest, is_last, summary_of(held.encoded)))
            if held.encoded.reasons and lap == account.tally.lap:
                skipping.append(held)
        return reports, skipping

    def draw(self, account: Account, measure: Measure, want: float, unit: Measure) -> Drawn:
        """Draw about `want` by that `measure`: from the oldest block first, and evenly from its slices."""
        slices, parts = list[HeldSlice](), [np.zeros((5, 0), np.int64)]
        for block in self._blocks(account):
            own = self._opened(account, account.opened[block])
            lengths = account.opened["rows"][block]
            places = ranges(account.left.offsets[block], lengths)
            chosen = np.flatnonzero(account.left.values[places])
            turns = np.concatenate([each.turns for each in own])[chosen]
            if self._settings.shuffle:
                chosen, turns = _earliest(chosen, turns)
            amounts = np.concatenate([each.amounts[measure] for each in own])[chosen]
            count = int((amounts.cumsum() - amounts / 2).searchsorted(want, "right"))
            if count and self._settings.shuffle:
                count = int(turns.searchsorted(turns[count - 1], "right"))
            is_enough, chosen, want = count < len(chosen), chosen[:count], want - int(amounts[:count].sum())
            numbers = len(slices) + owners(lengths)[chosen]
            rows = np.concatenate([each.rows for each in own])[chosen]
            units = np.concatenate([each.amounts[unit] for each in own])[chosen]
            laps = np.full(count, account.opened["lap"][block[0]])
            parts.append(np.stack([numbers, rows, places[chosen], laps, units]))
            slices += own if count else []
            if is_enough or want <= 0:
                break
        return Drawn(slices, *np.concatenate(parts, axis=1))

    def _blocks(self, account: Account) -> Iterator[list[int]]:
        """Yield the places in `opened` of each of this rank's blocks, oldest first. A block ends where a lap does."""
        own = np.flatnonzero(account.opened["owner"] == self._rank)
        ages = dict(zip(own.tolist(), account.opened[own][["lap", "block"]].tolist(), strict=True))
        return (list(block) for _, block in groupby(sorted(ages, key=ages.__getitem__), ages.get))

    def _opened(self, account: Account, entries: Array) -> list[HeldSlice]:
        """Return slices that were reported on, which another run or another rank may have done."""
        slices = []
        for name, (lap, digest) in zip(self._names(account, entries), entries[["lap", "digest"]].tolist(), strict=True):
            held = self._slice(account, name, lap)
            if held is None or held.digest != digest:
                raise Error(
                    f"{self._shards.shards[name[0].shard].name} gives other records than it gave earlier in this run, "
                    "so it is not known which are still to come. Restore the file, and any code that reads it. Or "
                    "leave it out, and resume with changed=True."
                )
            slices.append(held)
        return slices

    def _slice(self, account: Account, name: SliceName, lap: int) -> HeldSlice | None:
        if (name, lap) not in self._held:
            if (encoded := self._reader.get(name).encoded) is None:
                return None
            section, index = name
            identity = salt(int(account.numbers[section.shard]), section.number, index)
            self._held[name, lap] = HeldSlice(self._shards, encoded, identity, account.seed, lap, self._settings)
        return self._held[name, lap]

    def _names(self, account: Account, entries: Array) -> list[SliceName]:
        places = entries[["shard", "section", "index"]].tolist()
        return [(self._section(account, shard, section), index) for shard, section, index in places]

    def _section(self, account: Account, shard: int, section: int) -> SectionName:
        return SectionName(self._dataset, shard, section, int(account.sections[shard]))


def _earliest(rows: Array, turns: Array) -> tuple[Array, Array]:
    order = turns.argsort(kind="stable")
    return rows[order], turns[order]
