"""What all ranks know of a run: which slices are dealt, who holds them, and which of their rows are still to come.

Nothing here changes once it is made. Each rank computes the next ledger from the same reports, so all have the same.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from plait._core.notes import CountedNote, NoteCounts
from plait._core.ragged import Array, Ragged
from plait._data.dataset.summary import Summary

Measure = Literal["rows", "tokens", "distinct"]
MEASURES: tuple[Measure, ...] = ("rows", "tokens", "distinct")

ENTRY = np.dtype(
    [(name, "<i8") for name in ("lap", "block", "owner", "shard", "section", "index", "has_tail", *MEASURES, "digest")]
)
"""One slice in one lap. `index` counts within its section. Reading it tells the `MEASURES` and the `digest`."""


class Tail(NamedTuple):
    """A section with more slices to deal, from `next` on. They go to its `holders`, who have its file open."""

    lap: int
    shard: int
    section: int
    next: int
    holders: tuple[int, ...]


class SliceReport(NamedTuple):
    """What the rank that has read a slice tells the others."""

    rows: int
    tokens: int
    distinct: int
    digest: int
    is_last: bool
    summary: Summary


def _no_listing() -> Array:
    return np.zeros(0, np.uint8)


@dataclass(frozen=True)
class Tally:
    """What became of the records of one lap, as far as they are read."""

    lap: int
    kept: int = 0
    cut: int = 0
    dropped: int = 0
    reasons: Mapping[str, int] = field(default_factory=dict)
    notes: Sequence[CountedNote] = ()

    def plus(self, summaries: Sequence[Summary]) -> Tally:
        reasons, notes = Counter(self.reasons), NoteCounts(self.notes)
        for summary in summaries:
            reasons.update(summary.reasons)
            for note, total, _ in summary._all_notes:
                notes.add(note, total, [])
        return Tally(
            self.lap,
            self.kept + sum(each.kept for each in summaries),
            self.cut + sum(each.cut for each in summaries),
            self.dropped + sum(each.dropped for each in summaries),
            dict(reasons.most_common()),
            list(notes),
        )

    def as_summary(self, listing: Callable[[], Array] = _no_listing) -> Summary:
        skipped = sum(self.reasons.values())
        return Summary(self.kept, self.cut, skipped, self.dropped, dict(self.reasons), listing, self.notes)


def no_entries() -> Array:
    return np.zeros(0, ENTRY)


@dataclass(frozen=True)
class Account:
    """One dataset's part of the ledger.

    Attributes:
        seed: Keys its orders. It comes from the dataset's first name, so that a new name changes nothing.
        numbers, sections, taken: For each shard: the number that keys its order, its sections, and how many of those
            are dealt in this `lap`.
        claims: The slices that are dealt, and not yet reported on.
        opened, left: Those that have rows to come, and for each a flag for every row, in `held.HeldSlice`'s order.
        read: The number of "slices" that were reported on, and their `MEASURES`, for estimates.
        owed: How far a mix is behind this dataset's share, in records or tokens.
        last_lap: Under weights, the epoch goes on until this lap is through.
    """

    seed: int
    numbers: Array
    sections: Array
    taken: Array
    lap: int
    last_lap: int
    tally: Tally
    blocks: int = 0
    tails: tuple[Tail, ...] = ()
    claims: Array = field(default_factory=no_entries)
    opened: Array = field(default_factory=no_entries)
    left: Ragged = field(default_factory=lambda: Ragged.from_lengths(np.zeros(0, np.bool_), []))
    read: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(("slices", *MEASURES), 0))
    owed: float = 0.0

    @cached_property
    def rows_left(self) -> Array:
        return self.left.reduce(np.add, np.int64)

    def amounts_left(self, measure: Measure) -> Array:
        """Estimate what is left of each open slice, as if its rows were all alike."""
        return self.rows_left * -(-self.opened[measure] // self.opened["rows"])

    def held(self, measure: Measure, world_size: int, up_to_lap: float = math.inf) -> Array:
        """Estimate how much each rank has at hand."""
        amounts = self.amounts_left(measure) * (self.opened["lap"] <= up_to_lap)
        return np.bincount(self.opened["owner"], amounts, world_size).astype(np.int64)

    def have_claims(self, world_size: int, up_to_lap: float = math.inf) -> Array:
        return np.bincount(self.claims["owner"], self.claims["lap"] <= up_to_lap, world_size) > 0

    def mean(self, measure: Measure, per: str) -> float:
        """Return the mean so far, such as "tokens" per "slices", or 1 if nothing is known yet."""
        return max(self.read[measure], 1) / max(self.read[per], 1) if self.read["rows"] else 1.0

    @cached_property
    def unread_lap(self) -> int:
        """The first lap with slices that are not reported on."""
        undealt = self.lap if (self.taken < self.sections).any() else self.lap + 1
        return min([int(self.claims["lap"].min(initial=undealt)), *(tail.lap for tail in self.tails)])

    @property
    def oldest_lap(self) -> int:
        """The first lap that is not through."""
        return int(self.opened["lap"].min(initial=self.unread_lap))

    def next_block(self, rank: int) -> Array:
        """Return where in `claims` the block is that a rank reads next."""
        own = np.flatnonzero(self.claims["owner"] == rank)
        blocks = self.claims["block"][own]
        return own[blocks == blocks.min()] if len(own) else own

    def with_reports(self, claims: Array, reports: Sequence[SliceReport]) -> Account:
        """Open the slices at these places in `claims`, and note where their sections end or go on."""
        entries = self.claims[claims]
        for name in (*MEASURES, "digest"):
            entries[name] = [getattr(report, name) for report in reports]
        tails = {tail[:3]: tail for tail in self.tails}
        places = entries[["lap", "shard", "section", "has_tail", "owner"]].tolist()
        for (lap, shard, section, has_tail, owner), report in zip(places, reports, strict=True):
            if has_tail and report.is_last:
                tails.pop((lap, shard, section), None)
            elif not has_tail and not report.is_last:  # the section was expected to be a single slice
                tails[lap, shard, section] = Tail(lap, shard, section, 1, (owner,))

        counted = np.flatnonzero(entries["lap"] == self.tally.lap).tolist()
        exist = sum(bool(report.rows or not report.is_last) for report in reports)
        amounts = {"slices": exist} | {name: int(entries[name].sum()) for name in MEASURES}
        entries = entries[entries["rows"] > 0]
        all_left = Ragged.from_lengths(np.ones(entries["rows"].sum(), np.bool_), entries["rows"])
        return replace(
            self,
            tails=tuple(tails.values()),
            claims=np.delete(self.claims, claims),
            opened=np.concatenate([self.opened, entries]),
            left=Ragged.concatenate([self.left, all_left]),
            read={name: before + amounts[name] for name, before in self.read.items()},
            tally=self.tally.plus([reports[number].summary for number in counted]),
        )

    def without(self, rows: Array) -> Account:
        """Strike out these places in `left.values`, and close the slices that have no row left."""
        flags = self.left.values.copy()
        flags[rows] = False
        left = Ragged(flags, self.left.offsets)
        return replace(self, left=left).keeping(left.reduce(np.logical_or))

    def without_later_laps(self) -> Account:
        """Take back all that was dealt beyond the oldest lap."""
        if (lap := self.oldest_lap) >= self.lap:
            return self
        claims, tails = self.claims[self.claims["lap"] == lap], tuple(tail for tail in self.tails if tail.lap == lap)
        return self.keeping(self.opened["lap"] == lap, lap=lap, taken=self.sections, claims=claims, tails=tails)

    def keeping(self, is_kept: Array, **changes: Any) -> Account:
        """Keep only some of the open slices."""
        lengths = self.left.lengths
        left = Ragged.from_lengths(self.left.values[is_kept.repeat(lengths)], lengths[is_kept])
        return replace(self, opened=self.opened[is_kept], left=left, **changes)


class Progress(NamedTuple):
    """What all ranks have done in the first `steps` of a round.

    Attributes:
        rows, amounts: For each dataset, the places of its rows in `Account.left.values`, and their records or tokens.
    """

    steps: int
    rows: Sequence[Array]
    amounts: Sequence[int]


@dataclass(frozen=True)
class Ledger:
    """The run as it stands between two rounds.

    Attributes:
        step: The steps of the run, over all its epochs.
        rounds, amount: The rounds of this epoch, and the records or tokens that they delivered.
        shares: Each dataset's share of what comes next.
        date: The day that chat templates print, from the first round on.
    """

    accounts: tuple[Account, ...]
    epoch: int
    step: int = 0
    rounds: int = 0
    amount: int = 0
    shares: tuple[float, ...] = ()
    date: str | None = None

    def after(self, progress: Progress) -> Ledger:
        total = sum(progress.amounts)
        accounts = (
            replace(account.without(rows), owed=account.owed + share * total - amount)
            for account, share, rows, amount in zip(
                self.accounts, self.shares, progress.rows, progress.amounts, strict=True
            )
        )
        step, rounds = self.step + progress.steps, self.rounds + 1
        return replace(self, accounts=tuple(accounts), step=step, rounds=rounds, amount=self.amount + total)

    def with_account(self, dataset: int, account: Account) -> Ledger:
        return replace(self, accounts=(*self.accounts[:dataset], account, *self.accounts[dataset + 1 :]))
