"""Handing out slices to ranks. Every rank does this for all, so it depends on nothing but the ledger."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from plait._core.orders import strides
from plait._core.ragged import Array, Ragged, offsets_of, owners
from plait._core.randomness import salt
from plait._data.streaming.shards import Shard
from plait._loading.loader.streaming.ledger import ENTRY, Account, Measure, Tail

_MOST_TAILS = 32  # files that a rank keeps open
_FEWEST_TAILS = 4  # with fewer of its own, a rank also reads some that others hold, or a batch would be of one file


class Dealer:
    """Deals one dataset's slices. Each block takes from every shard in proportion to what is left of it."""

    def __init__(self, shards: Sequence[Shard], world_size: int, *, shuffle: bool, is_endless: bool) -> None:
        self.world_size, self.shuffle, self.is_endless = world_size, shuffle, is_endless
        self.slices = np.array([max(shard.slices, 1) for shard in shards], np.int64)
        self._sections = np.array([max(shard.sections, 1) for shard in shards], np.int64)
        self.is_sequential = np.array([shard.is_sequential for shard in shards], np.bool_)
        if shuffle:  # a small file is dealt as one slice, and gets a tail only if it turns out to have more
            self.is_sequential &= self.slices > 1

    @property
    def is_hardly_shuffled(self) -> bool:
        """Whether most of the slices are in a few sections, each of which is far longer than a block."""
        lengths = np.where(self.is_sequential, self.slices // self._sections, 0)
        is_long = lengths > 2 * _MOST_TAILS
        return bool(
            self._sections[is_long].sum() < _FEWEST_TAILS and 2 * self.slices[is_long].sum() > self.slices.sum()
        )

    def deal(self, account: Account, ranks: Sequence[int], size: int) -> Account:
        """Give each of these ranks a block of about `size` slices. If there are too few, the first ranks get them."""
        deal = _Deal(self, account, ranks)
        wanted = size * len(ranks)
        while len(deal.claims) < wanted:
            left = self.undealt(deal.account)
            # Only reading shows that a lap has no more, and no repeat should come while the first lap may have.
            is_first_open = deal.account.lap == account.tally.lap and (deal.claims or len(account.claims))
            if not left and self.is_endless and account.sections.any() and not is_first_open:
                deal.account = replace(deal.account, lap=deal.account.lap + 1, taken=np.zeros_like(account.taken))
                continue
            # The last blocks of an epoch get smaller, so that the ranks run out together.
            fair = left if self.is_endless else math.ceil(left * len(ranks) / self.world_size)
            deal.take(min(wanted - len(deal.claims), fair))
            if deal.account.tails or not (left and self.is_endless):  # only reading tells where a tail ends
                break
        claims = np.concatenate([account.claims, np.array(deal.claims, ENTRY)])
        return replace(deal.account, claims=claims, blocks=account.blocks + len(ranks) * bool(deal.claims))

    def undealt(self, account: Account) -> int:
        """Estimate the slices of this lap that no rank has been given."""
        return int(self.unopened(account).sum()) + sum(self.rest_of(account, tail) for tail in account.tails)

    def unopened(self, account: Account) -> Array:
        """Estimate each shard's slices in the sections that are not dealt."""
        each = np.where(self.is_sequential, -(-self.slices // np.maximum(account.sections, 1)), 1)
        return (account.sections - account.taken) * each

    def rest_of(self, account: Account, tail: Tail) -> int:
        expected = int(self.slices[tail.shard] // account.sections[tail.shard])
        return max(expected - tail.next, tail.next // 8, 1)  # one that outlasts its estimate may go on for long


class _Deal:
    """One call of `Dealer.deal`."""

    def __init__(self, dealer: Dealer, account: Account, ranks: Sequence[int]) -> None:
        self.dealer, self.account, self.claims = dealer, account, list[tuple[int, ...]]()
        self._blocks = {rank: account.blocks + number for number, rank in enumerate(ranks)}
        self._turns = cycle(ranks)

    def take(self, count: int) -> None:
        """Deal about so many slices of the current lap, to the ranks in turn."""
        dealer, account = self.dealer, self.account
        single = np.where(dealer.is_sequential, 0, account.sections - account.taken)
        if not count:
            return
        if dealer.shuffle:
            kinds = np.array([single.sum(), dealer.undealt(account) - single.sum()])
            singles = min(int(self._spread(kinds, count, "kinds")[0]), int(kinds[0]))
            counts, in_tails = self._spread(single, singles, "shards"), count - singles
        else:
            comes_first = np.cumsum(dealer.is_sequential & (account.taken < account.sections)) == 0
            counts = np.diff(np.minimum(offsets_of(single * comes_first), 0 if account.tails else count))
            in_tails = 0 if counts.any() else count
        for shard, section in self._take_sections(counts):
            self._claim(next(self._turns), account.lap, shard, section, 0, has_tail=False)
        if in_tails:
            self._deal_tails(Counter(islice(self._turns, in_tails)))

    def _claim(self, rank: int, lap: int, shard: int, section: int, index: int, *, has_tail: bool) -> None:
        self.claims.append((lap, self._blocks[rank], rank, shard, section, index, has_tail, 0, 0, 0, 0))

    def _spread(self, weights: Array, count: int, *purpose: object) -> Array:
        """Divide `count` by weight, so that each gets its share rounded up or down. Chance decides which."""
        total, account = int(weights.sum()), self.account
        if not count:
            return np.zeros_like(weights)
        start = int(salt(account.seed, account.lap, account.blocks, *purpose)) % total
        return np.diff((offsets_of(weights) * count + start) // total)

    def _take_sections(self, counts: Array) -> list[tuple[int, int]]:
        """Take the next sections of each shard, in an order that spreads any run of them over the shard."""
        account, taken = self.account, list[tuple[int, int]]()
        for shard in np.flatnonzero(counts).tolist():
            sections = account.taken[shard] + np.arange(counts[shard])
            if self.dealer.shuffle:
                key = salt(account.seed, account.lap, int(account.numbers[shard]))
                sections = strides(sections, int(account.sections[shard]), key)
            taken += [(shard, section) for section in sections.tolist()]
        self.account = replace(account, taken=account.taken + counts)
        return taken

    def _deal_tails(self, slots: dict[int, int]) -> None:
        """Give each rank so many slices, of the tails that it holds."""
        tails = list(self.account.tails)
        held: dict[int, list[int]] = defaultdict(list)
        for number, tail in enumerate(tails):
            for rank in tail.holders:
                held[rank].append(number)
        has_unopened = self._open_tails(slots, tails, held)
        waiting = int(self.dealer.unopened(self.account)[self.dealer.is_sequential].sum()) // self.dealer.world_size
        for rank, count in slots.items():
            if not has_unopened:
                self._join_tails(rank, tails, held[rank])
            own = held[rank][: _MOST_TAILS if self.dealer.shuffle else 1]
            if not own:
                continue
            # Each tail goes by what is left of it, and of the sections that wait for its place.
            weights = [self.dealer.rest_of(self.account, tails[number]) + waiting // len(own) for number in own]
            for number, share in zip(own, self._spread(np.array(weights), count, rank).tolist(), strict=True):
                tail = tails[number]
                for index in range(tail.next, tail.next + share):
                    self._claim(rank, tail.lap, tail.shard, tail.section, index, has_tail=True)
                tails[number] = tail._replace(next=tail.next + share)
        self.account = replace(self.account, tails=tuple(tails))

    def _open_tails(self, slots: dict[int, int], tails: list[Tail], held: dict[int, list[int]]) -> bool:
        """Open sequential sections for the ranks that have room. Say whether any stay unopened."""
        dealer, account = self.dealer, self.account
        unopened = np.where(dealer.is_sequential, account.sections - account.taken, 0)
        total = int(unopened.sum())
        most = min(math.ceil((total + len(tails)) / dealer.world_size), _MOST_TAILS) if dealer.shuffle else 1
        wishes = [(nth, rank) for rank, count in slots.items() for nth in range(len(held[rank]), min(most, count))]
        ranks = [rank for _, rank in sorted(wishes)[:total]]
        if dealer.shuffle:
            counts = self._by_size(unopened, len(ranks))
        else:
            counts = np.diff(np.minimum(offsets_of(unopened), len(ranks)))
        for rank, (shard, section) in zip(ranks, self._take_sections(counts), strict=True):
            held[rank].append(len(tails))
            tails.append(Tail(account.lap, shard, section, 0, (rank,)))
        return total > len(ranks)

    def _by_size(self, unopened: Array, count: int) -> Array:
        """Choose so many of each shard's unopened sections. A large one comes early, or it would fill the lap's end."""
        sizes, counts = self.dealer.unopened(self.account), np.zeros_like(unopened)
        while missing := count - int(counts.sum()):
            counts = np.minimum(counts + self._spread(sizes * (counts < unopened), missing, "tails"), unopened)
        return counts

    def _join_tails(self, rank: int, tails: list[Tail], own: list[int]) -> None:
        """Have a rank share others' tails. It must read each from its start, so it joins late only if it has none."""

        def rest_for_each(number: int) -> float:
            return self.dealer.rest_of(self.account, tails[number]) / (len(tails[number].holders) + 1)

        while len(own) < (_FEWEST_TAILS if self.dealer.shuffle else 1):
            early = _MOST_TAILS * self.dealer.world_size if own else math.inf
            others = [number for number, tail in enumerate(tails) if tail.next <= early and number not in own]
            if not others:
                return
            own.append(number := max(others, key=rest_for_each))
            tails[number] = tails[number]._replace(holders=(*tails[number].holders, rank))


def levelled(account: Account, lap: int, measure: Measure, world_size: int) -> Account:
    """Move the last rows of a lap between ranks, until all have about as much of it. A slice may get several owners."""
    opened, left = account.opened, account.left
    places = np.flatnonzero(left.values & (opened["lap"] <= lap).repeat(left.lengths))
    entries = owners(left.lengths)[places]
    by_owner = opened["owner"][entries].argsort(kind="stable")
    places, entries = places[by_owner], entries[by_owner]
    ranks, costs = opened["owner"][entries], -(-opened[measure] // opened["rows"])[entries]

    # All amounts are times the world size, so that a rank's fair share is a whole number: the total.
    sums = offsets_of(costs * world_size)
    fair, bounds = int(costs.sum()), sums[ranks.searchsorted(np.arange(world_size + 1))]
    if not len(places) or np.ptp(np.diff(bounds)) <= costs.max() * world_size:
        return account
    is_spare = sums[1:] - bounds[ranks] > fair
    kept = np.bincount(ranks[~is_spare], costs[~is_spare], world_size).astype(np.int64) * world_size
    spare = offsets_of(costs[is_spare] * world_size)
    takers = offsets_of(fair - kept).searchsorted((spare[:-1] + spare[1:]) // 2, "right") - 1
    places, entries = places[is_spare], entries[is_spare]

    pairs, pair_of_row = np.unique(entries * world_size + takers, return_inverse=True)
    moved = opened[pairs // world_size]
    moved["owner"] = pairs % world_size
    flags = Ragged.from_lengths(np.zeros(moved["rows"].sum(), np.bool_), moved["rows"])
    flags.values[flags.offsets[pair_of_row] + places - left.offsets[entries]] = True
    both = replace(account, opened=np.concatenate([opened, moved]), left=Ragged.concatenate([left, flags]))
    return both.without(places)


def on_other_ranks(account: Account, world_size: int) -> Account:
    """Give what the ranks of another world held to these."""
    claims, opened = account.claims.copy(), account.opened.copy()
    claims["owner"] %= world_size
    opened["owner"] %= world_size
    tails = [
        tail._replace(holders=tuple(sorted({rank % world_size for rank in tail.holders}))) for tail in account.tails
    ]
    return replace(account, claims=claims, opened=opened, tails=tuple(tails))
