"""A pass over streaming data: round after round, with the slices that each needs read before it."""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from plait._core.errors import Error
from plait._core.hashing import fingerprint
from plait._core.notes import NoteCounts
from plait._core.ragged import Array
from plait._data.streaming.joined import no_usable_record
from plait._encoding.spec.batch import Batch
from plait._encoding.spec.unread import refuse_mixed_records
from plait._loading.loader.source import Pass
from plait._loading.loader.streaming.dealing import levelled
from plait._loading.loader.streaming.held import Holding
from plait._loading.loader.streaming.ledger import Account, Ledger, Measure, Progress, SliceReport
from plait._loading.loader.streaming.pool import Pool
from plait._loading.loader.streaming.reading import SliceReader
from plait._loading.loader.streaming.round import Round
from plait._loading.loader.streaming.shares import (
    Want,
    before_repeats,
    cost_measure,
    separate_wants,
    shared_wants,
    with_shares,
)
from plait._loading.loader.streaming.workers import Workers

if TYPE_CHECKING:
    from plait._loading.loader.streaming.source import StreamingSource

_BLOCK = 32  # slices that a rank draws from at a time, which a mix divides among its datasets
_SMALLEST_BLOCK, _LARGEST_BLOCK = 8, 1024
_LAST_POOL = 1.5  # times the usual size, so that an epoch does not end on a tiny one


@dataclass(frozen=True)
class Bookmark:
    """A ledger and, within the round that was planned from it, a way to learn how far that has come."""

    ledger: Ledger
    progress: Callable[[], Progress] | None = None

    @property
    def latest(self) -> Ledger:
        return self.ledger if self.progress is None else self.ledger.after(self.progress())


class StreamingPass(Pass[Bookmark]):
    steps_left = None

    def __init__(self, source: StreamingSource, start: Bookmark) -> None:
        self._source, self._position = source, start
        self._mixture, self._ranks = source.mixture, source.ranks
        self._unit: Measure = "tokens" if self._mixture.by == "tokens" else "rows"
        self._settings = [plan.settings for plan in source.plans for _ in plan.datasets]

    def __reduce__(self) -> tuple[object, ...]:
        return StreamingPass, (self._source, Bookmark(self._position.latest))

    @property
    def position(self) -> Bookmark:
        return self._position

    def batches(self) -> Generator[Batch, None, None]:
        source, delivery = self._source, self._source.options.delivery
        ledger = replace(self._position.ledger, date=self._agree_on_the_start())
        with (
            Workers.running(self._mixture.datasets, delivery) as workers,  # first, since a fork copies no threads
            source.reader(str(ledger.date), workers) as reader,
        ):
            self._begin(reader)
            for round_, first in self._rounds(ledger):
                options = {"seed": source.options.settings.seed, "return_tensors": delivery.return_tensors}
                with closing(delivery.hand_over(round_.batches(first, source.filler, workers, **options))) as batches:
                    for steps, batch in enumerate(batches, first + 1):
                        self._position = Bookmark(round_.ledger, partial(round_.progress, steps))
                        yield batch

    def _begin(self, reader: SliceReader) -> None:
        self._reader = reader
        self._pools: Sequence[Pool | None] = [None] * len(self._source.plans)
        self._holdings = [
            Holding(number, shards, reader, self._ranks.rank, self._settings[number])
            for number, shards in enumerate(self._mixture.datasets)
        ]

    def _agree_on_the_start(self) -> str:
        """Refuse ranks that differ in anything that the ledger depends on. Return the day for chat templates."""
        date = self._position.ledger.date or datetime.date.today().isoformat()
        if self._ranks.count == 1:
            return date
        state = self._source.save(self._position.ledger.epoch, self._position)
        (first, date), *others = self._ranks.gather(lambda: ({key: fingerprint(state[key]) for key in state}, date))
        for rank, (other, _) in enumerate(others, 1):
            if differing := [key for key in first if first[key] != other.get(key)]:
                raise Error(
                    f"The loaders of ranks 0 and {rank} differ in {differing} of their states. Give every rank all the "
                    "shards, the same options and the same state: the loader shares out the data itself."
                )
        return date

    def _rounds(self, ledger: Ledger) -> Generator[tuple[Round, int], None, None]:
        """Yield each round, with the step at which to enter it."""
        if self._position.progress is not None:
            done = self._position.progress()
            round_ = self._round(ledger)
            # Another release may plan otherwise. Then the rows that are left are still known.
            if done.steps <= round_.steps and all(map(np.array_equal, done.rows, round_.progress(done.steps).rows)):
                yield round_, done.steps
                done = round_.progress(round_.steps)
            ledger = ledger.after(done)
        while not self._is_over(ledger) and not self._is_over(ledger := self._supplied(ledger)):
            round_ = self._round(ledger)
            yield round_, 0
            ledger = ledger.after(round_.progress(round_.steps))
        self._position = Bookmark(ledger)

    def _is_over(self, ledger: Ledger) -> bool:
        weights, size = self._mixture.weights, self._mixture.size
        if size:
            return ledger.amount >= size
        shares = weights.shares(ledger.epoch, ledger.step) if weights else [1] * len(ledger.accounts)
        return all(
            each.oldest_lap > each.last_lap for each, share in zip(ledger.accounts, shares, strict=True) if share
        )

    def _round(self, ledger: Ledger) -> Round:
        wants = self._wants(ledger)
        is_last = self._are_last(ledger, wants)
        self._hold(ledger, wants)
        if self._mixture.weights:
            wants = before_repeats(ledger, wants, self._source.plans, self._ranks.count)

        def draw() -> list[Pool]:
            pools = []
            for plan, takes_all, before in zip(self._source.plans, is_last, self._pools, strict=True):
                drawn = []
                for number in plan.datasets:
                    measure, size = wants[number]
                    account, size = ledger.accounts[number], math.inf if takes_all else size
                    drawn.append(self._holdings[number].draw(account, measure, size, self._unit))
                pools.append(Pool(plan, drawn, before))
            self._pools = pools
            return pools

        return Round(ledger, self._mixture, self._source.plans, self._ranks, draw, is_last)

    def _wants(self, ledger: Ledger) -> list[Want]:
        if self._mixture.separate:
            return separate_wants(ledger, self._unit, self._settings)
        return shared_wants(ledger, self._unit, self._settings[0], self._ranks.count)

    def _are_last(self, ledger: Ledger, wants: Sequence[Want]) -> list[bool]:
        """Say of each plan whether one more pool on each rank ends it."""

        def is_last(datasets: Sequence[int]) -> bool:
            own = [(ledger.accounts[number], wants[number]) for number in datasets]
            if self._mixture.weights or any(account.unread_lap <= account.lap for account, _ in own):
                return False
            left = sum(int(account.amounts_left(want.measure).sum()) for account, want in own)
            return left <= _LAST_POOL * self._ranks.count * sum(want.size for _, want in own)

        return [is_last(plan.datasets) for plan in self._source.plans]

    def _hold(self, ledger: Ledger, wants: Sequence[Want]) -> None:
        slices, sections = [], set()
        for holding, account, share, want in zip(self._holdings, ledger.accounts, ledger.shares, wants, strict=True):
            own, open_sections = holding.upcoming(account, *want) if share else ([], [])
            slices += own
            sections.update(open_sections)
        self._reader.hold(slices, sections)

    def _supplied(self, ledger: Ledger) -> Ledger:
        """Deal and read until each rank holds what the next round wants, and has a block to read ahead."""
        first_laps = [account.unread_lap for account in ledger.accounts]
        while True:
            ledger = with_shares(ledger, self._mixture.weights, self._unit, self._source.dealers)
            wants = self._wants(ledger)
            ledger = replace(ledger, accounts=tuple(self._dealt(ledger, *each) for each in enumerate(wants)))
            self._require_records(ledger, first_laps)
            self._hold(ledger, wants)
            readers = [self._readers(account, want) for account, want in zip(ledger.accounts, wants, strict=True)]
            if not np.any(readers):
                return self._levelled(ledger, wants)
            ledger = self._with_reports(ledger, readers)

    def _dealt(self, ledger: Ledger, dataset: int, want: Want) -> Account:
        account, share = ledger.accounts[dataset], ledger.shares[dataset]
        idle = np.flatnonzero(~account.have_claims(self._ranks.count))
        if not share or not len(idle):
            return account
        poorest_first = idle[account.held(want.measure, self._ranks.count)[idle].argsort(kind="stable")]
        for_a_round = want.size / account.mean(want.measure, "slices") if account.read["rows"] else 0
        size = min(max(round(_BLOCK * share), _SMALLEST_BLOCK, math.ceil(for_a_round)), _LARGEST_BLOCK)
        return self._source.dealers[dataset].deal(account, poorest_first.tolist(), size)

    def _readers(self, account: Account, want: Want) -> Array:
        """Say which ranks must report on their next block. If one is short and has none, all must, to share theirs.

        That holds for the oldest lap by itself too, or a rank would start on repeats while others hold unseen rows.
        """
        count, readers = self._ranks.count, []
        for lap in (account.oldest_lap, math.inf):
            is_short, has_block = account.held(want.measure, count, lap) < want.size, account.have_claims(count, lap)
            readers.append(has_block if (is_short & ~has_block).any() else has_block & is_short)
        return readers[0] | readers[1]

    def _with_reports(self, ledger: Ledger, readers: Sequence[Array]) -> Ledger:
        def report(dataset: int) -> list[SliceReport]:
            if not readers[dataset][self._ranks.rank]:
                return []
            reports, skipping = self._holdings[dataset].report(ledger.accounts[dataset])
            self._source.remember_skipped(dataset, skipping)
            return reports

        by_rank = self._ranks.gather(lambda: [report(dataset) for dataset in range(len(readers))])
        for dataset, account in enumerate(ledger.accounts):
            if len(ranks := np.flatnonzero(readers[dataset])):
                claims = np.concatenate([account.next_block(rank) for rank in ranks.tolist()])
                account = account.with_reports(claims, [each for reports in by_rank for each in reports[dataset]])
                refuse_mixed_records(self._mixture.datasets[dataset].name, NoteCounts(account.tally.notes))
                ledger = ledger.with_account(dataset, account)
        self._source.warn_of_skips(ledger)
        return ledger

    def _require_records(self, ledger: Ledger, first_laps: Sequence[int]) -> None:
        """Refuse a dataset that has been read from end to end, and has given no row."""
        for shards, account, first in zip(self._mixture.datasets, ledger.accounts, first_laps, strict=True):
            is_through = account.unread_lap > account.lap and not account.read["rows"]
            if not len(account.opened) and (is_through or account.unread_lap > first + 1):
                raise no_usable_record(shards, account.tally.reasons)

    def _levelled(self, ledger: Ledger, wants: Sequence[Want]) -> Ledger:
        """Share out the end of a lap, where some ranks would run out before the others."""
        count = self._ranks.count
        if count == 1:
            return ledger
        for plan, is_last in zip(self._source.plans, self._are_last(ledger, wants), strict=True):
            for dataset in plan.datasets:
                account, (measure, size) = ledger.accounts[dataset], wants[dataset]
                lap = account.oldest_lap if self._mixture.weights else account.lap
                if account.unread_lap > lap and (is_last or account.held(measure, count, lap).min() < size):
                    ledger = ledger.with_account(dataset, levelled(account, lap, cost_measure(plan.settings), count))
        return ledger
