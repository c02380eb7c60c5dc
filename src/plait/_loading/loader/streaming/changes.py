"""What differs between a saved run and today's, and carrying a dataset's account over to other shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plait._core.errors import Error, show
from plait._core.ragged import Array
from plait._data.streaming.shards import Shards
from plait._loading.loader.streaming.ledger import Account
from plait._loading.loader.streaming.matching import MARKS, MISSING, are_unchanged, match
from plait._loading.loader.streaming.state import unpacked

FIXED = ("seed", "shuffle", "slice_bytes")  # what is left of a slice is told by an order that follows from these


@dataclass(frozen=True)
class Pairing:
    """A saved dataset, by its `number` in the state, and what has become of its shards.

    Attributes:
        found: For each saved shard, its number among today's or `MISSING`.
        changed: The saved shards that were found with other content.
    """

    number: int
    found: Array
    changed: Array

    @classmethod
    def of(cls, number: int, saved: Mapping[str, Any], shards: Shards, marks: Array) -> Pairing:
        then = unpacked(saved["shards"], MARKS)
        found = match(then, shards.shards, marks)
        kept = np.flatnonzero(found != MISSING)
        return cls(number, found, kept[~are_unchanged(then[kept], marks[found[kept]])])

    @property
    def unchanged(self) -> int:
        return int(np.count_nonzero(self.found != MISSING)) - len(self.changed)

    def added(self, shards: Shards) -> Array:
        return np.setdiff1d(np.arange(len(shards.shards)), self.found)

    def differences(self, shards: Shards) -> Iterator[str]:
        if len(self.changed):
            yield f"other content in {_names(shards, self.found[self.changed])}"
        if len(added := self.added(shards)):
            yield f"no {_names(shards, added)}"
        if dropped := int(np.count_nonzero(self.found == MISSING)):
            yield f"{dropped:,} more shard{'s' if dropped > 1 else ''} than {shards.name}"
        elif (np.diff(self.found) < 0).any():
            yield f"another order of {shards.name}"

    def carry_over(self, account: Account, fresh: Account, shards: Shards) -> Account:
        """Return the account for today's shards. `fresh` is that of a run which has read none of them."""
        found, is_found = self.found, self.found != MISSING
        in_use = {*account.opened["shard"].tolist(), *(tail.shard for tail in account.tails)}
        in_use |= {shard for shard, index in account.claims[["shard", "index"]].tolist() if index}
        waiting = np.bincount(account.claims["shard"], minlength=len(found))
        for shard in self.changed.tolist():
            is_untouched, is_done = account.taken[shard] == 0, account.taken[shard] == account.sections[shard]
            if shard in in_use or not (is_untouched or (is_done and not waiting[shard])):
                raise Error(
                    f"{shards.shards[found[shard]].name} has changed, and the run has read part of it, so it is not "
                    "known which of its records are still to come. Restore it, leave it out, or give it another name "
                    "to have it read as a new shard."
                )
        numbers = np.arange(len(fresh.numbers)) + account.numbers.max() + 1
        sections, taken = fresh.sections.copy(), fresh.taken.copy()
        numbers[found[is_found]], taken[found[is_found]] = account.numbers[is_found], account.taken[is_found]
        is_begun = is_found & (
            (account.taken > 0) | np.isin(np.arange(len(found)), [*in_use, *account.claims["shard"]])
        )
        sections[found[is_begun]] = account.sections[is_begun]

        account = account.keeping(is_found[account.opened["shard"]])
        claims, opened = account.claims[is_found[account.claims["shard"]]], account.opened.copy()
        claims["shard"], opened["shard"] = found[claims["shard"]], found[opened["shard"]]
        tails = tuple(tail._replace(shard=int(found[tail.shard])) for tail in account.tails if is_found[tail.shard])
        return replace(
            account,
            numbers=numbers,
            sections=sections,
            taken=taken,
            claims=claims,
            opened=opened,
            tails=tails,
            owed=0.0,
        )


def pair_datasets(
    saved: Sequence[Mapping[str, Any]], names: Sequence[str], datasets: Sequence[Shards], marks: Sequence[Array]
) -> list[Pairing | None]:
    """Find each of today's datasets in the state: by its name or, if it had another or none, by its shards."""
    numbers = {each["name"]: number for number, each in enumerate(saved)}
    spare = [number for name, number in numbers.items() if name not in names]
    pairings: list[Pairing | None] = []
    for name, shards, own in zip(names, datasets, marks, strict=True):
        if name in numbers:
            pairings.append(Pairing.of(numbers[name], saved[numbers[name]], shards, own))
            continue
        candidates = [Pairing.of(number, saved[number], shards, own) for number in spare]
        best = max((each for each in candidates if each.unchanged), key=lambda each: each.unchanged, default=None)
        pairings.append(best)
        if best:
            spare.remove(best.number)
    return pairings


def differing_options(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    names = [name for name in {**then, **now} if then.get(name) != now.get(name)]
    return {name: f"{name}={show(then.get(name))} (now {show(now.get(name))})" for name in names}


def _names(shards: Shards, numbers: Array) -> str:
    return shards.shards[numbers[0]].name + (f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else "")
