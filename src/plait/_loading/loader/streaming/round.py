"""One round: each rank plans its pools, and all agree on the steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._core.ragged import Array, Ragged, owners
from plait._data.streaming.mixture import StreamingMixture
from plait._encoding.spec.batch import Batch
from plait._loading.loader.streaming.ledger import Ledger, Progress
from plait._loading.loader.streaming.pool import PlanOptions, Pool, with_steps
from plait._loading.loader.streaming.ranks import Ranks
from plait._loading.loader.streaming.shares import balanced_order, turns_of_plans
from plait._loading.loader.streaming.workers import Workers

_DROPPED, _NEVER = -1, np.iinfo(np.int64).max  # in place of a row's step


class _RankPlan(NamedTuple):
    """What a rank tells the others of one plan. `amounts` is [steps, datasets], and the rest has an entry a row."""

    datasets: Array
    places: Array
    steps: Array
    amounts: Array


class Round:
    """All ranks make it together. Each then knows every rank's rows at each of the `steps`, and so needs no more talk.

    Args:
        draw: Draws this rank's pools, one for each plan.
        is_last: For each plan, whether its pools hold all that is left of the epoch.
    """

    def __init__(
        self,
        ledger: Ledger,
        mixture: StreamingMixture,
        plans: Sequence[PlanOptions],
        ranks: Ranks,
        draw: Callable[[], list[Pool]],
        is_last: Sequence[bool],
    ) -> None:
        self.ledger, self._mixture, self._options, self._ranks, self._is_last = ledger, mixture, plans, ranks, is_last
        counts = np.array(ranks.gather(lambda: self._plan(draw())))
        reports = ranks.gather(lambda: [self._fit(number, own) for number, own in enumerate(counts.T)])
        by_plan = list(zip(*reports, strict=True))
        amounts = [np.sum([each.amounts for each in own], axis=0) for own in by_plan]
        if mixture.separate:
            totals = [each.sum(axis=1).tolist() for each in amounts]
            self._turns = np.array(turns_of_plans(totals, is_last, ledger), np.int64)
        else:
            self._turns = np.zeros(len(amounts[0]), np.int64)

        self._amounts = np.zeros((len(self._turns) + 1, len(mixture.datasets)), np.int64)
        self._places, self._steps = list[Array](), list[Array]()
        for number, own in enumerate(by_plan):
            steps = np.flatnonzero(self._turns == number)
            self._amounts[steps + 1] = amounts[number][: len(steps)]
            step_of = np.concatenate([steps, np.full(len(amounts[number]) - len(steps), _NEVER), [_DROPPED]])
            datasets, places, batches = (np.concatenate([each[column] for each in own]) for column in range(3))
            for dataset in plans[number].datasets:
                self._places.append(places[datasets == dataset])
                self._steps.append(step_of[batches[datasets == dataset]])
        self._amounts = self._amounts.cumsum(axis=0)
        self.steps = min([len(self._turns), *self._early_ends()])

    def progress(self, steps: int) -> Progress:
        rows = [np.sort(places[own < steps]) for places, own in zip(self._places, self._steps, strict=True)]
        return Progress(steps, rows, self._amounts[steps].tolist())

    def batches(self, first: int, filler: Callable[[int], Batch], workers: Workers, **options: Any) -> Iterator[Batch]:
        """Yield this rank's batches, from that step on. `filler` makes one for a dataset."""
        turns, names = self._turns[: self.steps], self._mixture.names if self._mixture.is_mix else None
        sources = []
        for number, (pool, plan) in enumerate(zip(self.pools, self._plans, strict=True)):
            own = plan.take(np.arange(np.count_nonzero(turns[:first] == number), np.count_nonzero(turns == number)))
            has_rows = own.lengths > 0
            batches = pool.batches(own.take(has_rows.nonzero()[0]), names, workers, **options)
            sources.append((iter(has_rows.tolist()), batches))
        for number in turns[first:].tolist():
            has_batch, batches = sources[number]
            yield next(batches) if next(has_batch) else filler(self._options[number].datasets[0])

    def _plan(self, pools: list[Pool]) -> list[int]:
        """Plan this rank's pools, and return the number of batches in each."""
        ledger, self.pools, self._plans, self._dropped = self.ledger, pools, list[Ragged](), list[Array]()
        key = (ledger.epoch << 32 | ledger.rounds) * self._ranks.count + self._ranks.rank
        for pool, options, is_last in zip(pools, self._options, self._is_last, strict=True):
            plan, dropped = pool.plan(key, is_last=is_last)
            if len(options.datasets) > 1 and options.settings.needs_lengths:  # which has sorted the datasets too
                owed = np.array([account.owed for account in ledger.accounts]) / self._ranks.count
                amounts = pool.amounts_in(plan, len(owed))
                plan = plan.take(balanced_order(amounts, np.array(ledger.shares), owed))
            self._plans.append(plan)
            self._dropped.append(dropped)
        return [len(plan) for plan in self._plans]

    def _fit(self, number: int, counts: Array) -> _RankPlan:
        """Give a plan as many steps as it has on every rank. At the end, all ranks match the one that has the most."""
        pool, dropped, steps = self.pools[number], self._dropped[number], int(counts.min())
        if self._options[number].settings.drop_last:
            dropped = dropped if steps else np.arange(len(pool))
        elif self._is_last[number] or not steps:
            steps = int(counts.max())
        plan = self._plans[number] = with_steps(self._plans[number], steps)
        rows = np.concatenate([plan.values, dropped])
        batches = np.concatenate([owners(plan.lengths), np.full(len(dropped), _DROPPED)])
        amounts = pool.amounts_in(plan, len(self._mixture.datasets))
        return _RankPlan(pool.datasets[rows].astype(np.int16), pool.places[rows], batches.astype(np.int32), amounts)

    def _early_ends(self) -> Iterator[int]:
        """Yield the numbers of steps after which the weights change, or the epoch of a weighted mix is over."""
        ledger, weights, size = self.ledger, self._mixture.weights, self._mixture.size
        if weights is None:
            return
        if change := weights.steps_until_change(ledger.step):
            yield change
        if size:
            yield int(self._amounts.sum(axis=1).searchsorted(size - ledger.amount))
            return
        last_steps = [0]
        for account, share, places, steps in zip(
            ledger.accounts, ledger.shares, self._places, self._steps, strict=True
        ):
            if not share or account.oldest_lap > account.last_lap:
                continue
            is_due = account.opened["lap"] <= account.last_lap
            steps = steps[is_due.repeat(account.left.lengths)[places]]
            if account.unread_lap <= account.last_lap or len(steps) < account.rows_left[is_due].sum():
                return
            last_steps.append(int(steps.max()))
        yield max(last_steps) + 1
