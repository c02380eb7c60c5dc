"""How much of each dataset a round takes, and the order that keeps the shares from step to step.

An *amount* is in the unit that the mix's weights count, and a *cost* in that of the loader's budget.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plait._core.ragged import Array
from plait._data.streaming.mixture import Weights
from plait._loading.loader.streaming.dealing import Dealer
from plait._loading.loader.streaming.ledger import Ledger, Measure
from plait._loading.loader.streaming.pool import PlanOptions
from plait._loading.planner import Settings

# A pool holds this much, within these numbers of batches. More would pack little better, and delay the first batch.
_POOL_TOKENS, _POOL_ROWS = 1 << 20, 2048
_FEWEST_BATCHES, _MOST_BATCHES = 16, 256
_POOL_SLICES, _MOST_AT_HAND = 15, 1024  # just under half a block, and batches
_MOST_SLICES = 64
_LAPS_FOR_ONE_MORE = 4
_SURE = 0.75  # of an estimate of what is left
_SMALL_POOL = 4  # batches: for a rare dataset, and in the round in which a dataset's lap ends


class Want(NamedTuple):
    """How much of a dataset each rank should draw, by some measure."""

    measure: Measure
    size: float


def with_shares(ledger: Ledger, weights: Weights | None, unit: Measure, dealers: Sequence[Dealer]) -> Ledger:
    """Set the shares of what comes next. Without weights they follow what is left, so all datasets end together."""
    accounts = ledger.accounts
    if weights:
        shares = weights.shares(ledger.epoch, ledger.step)
        owed = [each.owed if shares == ledger.shares else 0.0 for each in accounts]
    else:
        left = [
            int(each.amounts_left(unit).sum()) + (len(each.claims) + dealer.undealt(each)) * each.mean(unit, "slices")
            for each, dealer in zip(accounts, dealers, strict=True)
        ]
        shares = tuple(amount / (sum(left) or 1) for amount in left)
        owed = [each.owed if share else 0.0 for each, share in zip(accounts, shares, strict=True)]
        owed = [own - share * sum(owed) for own, share in zip(owed, shares, strict=True)]
    accounts = tuple(replace(each, owed=own) for each, own in zip(accounts, owed, strict=True))
    return replace(ledger, accounts=accounts, shares=shares)


def cost_measure(settings: Settings) -> Measure:
    if settings.max_tokens is None:
        return "rows"
    return "distinct" if settings.count == "distinct" else "tokens"


def _pool_size(settings: Settings, ledger: Ledger) -> tuple[int, int]:
    """Return the number of batches in a pool, and the cost of one."""
    cost = settings.max_tokens or settings.batch_size or 1
    least = (_POOL_TOKENS if settings.max_tokens else _POOL_ROWS) // cost
    # A store's slices are so large that more is at hand anyway, and a large pool is quicker to plan.
    in_a_slice = min(account.mean(cost_measure(settings), "slices") for account in ledger.accounts)
    at_hand = min(int(in_a_slice * _POOL_SLICES) // cost, _MOST_AT_HAND)
    if any(account.read["rows"] for account in ledger.accounts):  # records may be large, as with images
        largest = max(account.mean(cost_measure(settings), "slices") for account in ledger.accounts)
        least = min(least, int(largest * _MOST_SLICES) // cost)
    return max(min(least, _MOST_BATCHES), at_hand, _FEWEST_BATCHES), cost


def shared_wants(ledger: Ledger, unit: Measure, settings: Settings, world_size: int) -> list[Want]:
    """Fill one pool with all datasets by their shares, and make up for what each is owed."""
    measure, (batches, cost) = cost_measure(settings), _pool_size(settings, ledger)
    accounts, shares = ledger.accounts, ledger.shares
    if len(accounts) == 1:
        return [Want(measure, batches * cost * shares[0])]
    cost_of_a_unit = sum(share * each.mean(measure, unit) for share, each in zip(shares, accounts, strict=True))
    total = batches * cost / (cost_of_a_unit or 1)
    return [
        Want(unit, max(share * total + each.owed / world_size, 0) if share else 0)
        for share, each in zip(shares, accounts, strict=True)
    ]


def separate_wants(ledger: Ledger, unit: Measure, plans: Sequence[Settings]) -> list[Want]:
    """Give each dataset a pool of its own, with batches for its share of the steps."""
    steps = [
        share * account.mean(cost_measure(settings), unit) / _pool_size(settings, ledger)[1]
        for share, account, settings in zip(ledger.shares, ledger.accounts, plans, strict=True)
    ]
    wants = []
    for own, settings in zip(steps, plans, strict=True):
        batches, cost = _pool_size(settings, ledger)
        count = max(round(batches * own / sum(steps)), _SMALL_POOL) if own else 0
        wants.append(Want(cost_measure(settings), count * cost))
    return wants


def before_repeats(ledger: Ledger, wants: Sequence[Want], plans: Sequence[PlanOptions], world_size: int) -> list[Want]:
    """Make a round smaller, to end where a dataset's lap does, since a pool's rows come in any order.

    A dataset that has gone round often may have several laps in one pool, or a tiny one would keep all rounds small.
    """
    smaller = []
    for plan in plans:
        own, part = [wants[number] for number in plan.datasets], 1.0
        for number, (measure, size) in zip(plan.datasets, own, strict=True):
            account = ledger.accounts[number]
            last_lap = account.oldest_lap + (account.oldest_lap - account.tally.lap) // _LAPS_FOR_ONE_MORE
            if size and last_lap < account.unread_lap:
                part = min(part, _SURE * int(account.held(measure, world_size, last_lap).max()) / size)
        batches, cost = _pool_size(plan.settings, ledger)
        least = _SMALL_POOL / ((own[0].size / cost or 1) if len(own) == 1 else batches)
        smaller += [Want(measure, size * min(max(part, least), 1)) for measure, size in own]
    return smaller


def balanced_order(amounts: Array, shares: Array, owed: Array) -> Array:
    """Order batches that hold these `amounts` of each dataset, so that any run of them keeps to the shares.

    Each step takes the first batch that has more than its share of the dataset that is furthest behind.
    """
    surplus = amounts - amounts.sum(axis=1, keepdims=True) * shares
    helps, is_left = (surplus > 0).T.copy(), np.ones(len(amounts), np.bool_)
    order = np.empty(len(amounts), np.int64)
    for step in range(len(order)):
        candidates = helps[owed.argmax()] & is_left
        order[step] = batch = (candidates if candidates.any() else is_left).argmax()
        is_left[batch] = False
        owed = owed - surplus[batch]
    return order


def turns_of_plans(amounts: Sequence[Sequence[int]], is_last: Sequence[bool], ledger: Ledger) -> list[int]:
    """Return the dataset of each step, in a mix of separate batches. `amounts` has those of each dataset's steps.

    It stops when a dataset is due that has no step left, unless that is because it `is_last` in the epoch.
    """
    shares, owed = ledger.shares, [account.owed for account in ledger.accounts]
    taken, turns = [0] * len(amounts), list[int]()
    running = {number for number, own in enumerate(amounts) if len(own)}

    def due_after(number: int) -> tuple[float, int]:
        half_a_step = amounts[number][min(taken[number], len(amounts[number]) - 1)] / 2
        return (half_a_step - owed[number]) / shares[number], number

    while running:
        number = min(running, key=due_after)
        if taken[number] < len(amounts[number]):
            turns.append(number)
            owed[number] -= amounts[number][taken[number]]
            taken[number] += 1
        elif is_last[number]:
            running.remove(number)
        else:
            break
    return turns
