"""One dataset of a mix as an endless list of rows, of which each epoch takes the next ones."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from plait._core.orders import jittered, random_order, sorting_order, strides
from plait._core.ragged import Array, Ragged, offsets_of
from plait._core.randomness import Epoch, salt
from plait._data.dataset import RecordSet
from plait._data.dataset.families import families_of_rows
from plait._data.mix.quotas import Quotas

_MEASURED_AT_ONCE = 2**16  # rows, so that a tiny dataset's many rounds do not take a call each


class EpochRows(NamedTuple):
    """An epoch's rows of one dataset. Each has its round and, if any repeat, how often it came before in it."""

    rows: Array
    rounds: Array
    copies: Array | None


def count_tokens(records: RecordSet, rows: Array, epoch: Epoch, seed: int) -> Array:
    """Count each row's tokens in all streams, without padding."""
    streams = records.footprints(rows, epoch=epoch, seed=seed).values()
    return sum((stream.tokens for stream in streams), np.zeros(len(rows), np.int64))


class Cycle:
    """The rows come round and round in one order, so in any run of them their counts differ by one at most.

    With 10 rows, position 23 is the fourth row of that order in round 2.
    """

    def __init__(self, name: str, records: RecordSet, seed: int, shuffle: bool) -> None:
        self._name, self._records, self._seed, self._shuffle = name, records, seed, shuffle
        self.size = len(records.row_records)
        self._fixed_tokens: Array | None = None
        self._tokens_before_round = [0]
        self._found: dict[int, int] = {}
        self.families = np.zeros(0, np.int64)
        self._rows_by_family: Array | None = None

    def keep_together(self, name: str | None) -> None:
        """Go round family by family, or with no name record by record, so that an epoch takes their rows together."""
        self.families = families_of_rows(self._records, name)
        sizes = np.unique(self.families, return_counts=True)[1]
        rows = Ragged.from_lengths(sorting_order(self.families), sizes)
        self._rows_by_family = rows.take(self._walk(np.arange(len(rows)), len(rows))).values

    def positions(self, quotas: Quotas, number: int, epoch: int) -> range:
        """Return the positions that an epoch takes, for the dataset that has this number in the mix."""
        amounts = quotas.between(number, epoch)
        return range(*(amounts if quotas.unit == "records" else map(self._position_after, amounts)))

    def epoch_rows(self, positions: range, epoch: int) -> EpochRows:
        """Return the rows at these positions, in this epoch's order."""
        steps, copies = self._order(len(positions), epoch)
        rows, rounds = self._at(steps + positions.start)
        return EpochRows(rows, rounds, copies)

    def tokens(self, rows: Array, rounds: Array) -> Array:
        if self._records.compiled.varies:
            return count_tokens(self._records, rows, rounds, self._seed)
        if self._fixed_tokens is None:
            self._fixed_tokens = count_tokens(self._records, np.arange(self.size), 0, 0).astype(np.int32)
        return self._fixed_tokens.take(rows)

    def _at(self, positions: Array) -> tuple[Array, Array]:
        rounds = positions // self.size
        steps = positions - rounds * self.size
        return self._walk(steps, self.size) if self._rows_by_family is None else self._rows_by_family[steps], rounds

    def _walk(self, steps: Array, count: int) -> Array:
        return strides(steps, count, salt("mix", self._seed, self._name)) if self._shuffle else steps

    def _order(self, count: int, epoch: int) -> tuple[Array, Array | None]:
        def key(purpose: str) -> np.uint64:
            return salt("mix", self._seed, self._name, epoch, purpose)

        if count <= self.size:
            return random_order(count, key("rows")) if self._shuffle else np.arange(count), None
        if not self._shuffle:
            return np.arange(count), np.arange(count) // self.size
        # Each time through has one order, then jittered: a row meets others, but stays half a dataset from its copy.
        extra = count % self.size  # the rows that come once more than the rest
        once = np.concatenate([random_order(extra, key("extra")), extra + random_order(self.size - extra, key("rows"))])
        steps = jittered(count, self.size // 2 + 1, key("jitter"))
        copies = steps // self.size
        return copies * self.size + once.take(steps - copies * self.size), copies

    def _position_after(self, tokens: int) -> int:
        """Return the position up to which the cycle has most nearly so many tokens."""
        if tokens not in self._found:
            round_, before = self._round_at(tokens)
            sums = before + offsets_of(self._tokens_of_rounds(round_, 1))
            self._found[tokens] = round_ * self.size + int(np.abs(sums - tokens).argmin())
        return self._found[tokens]

    def _round_at(self, tokens: int) -> tuple[int, int]:
        """Return the round in which so many tokens are reached, and the tokens before it."""
        sums = self._tokens_before_round
        while sums[-1] <= tokens and (self._records.compiled.varies or len(sums) == 1):
            rounds = self._tokens_of_rounds(len(sums) - 1, max(_MEASURED_AT_ONCE // self.size, 1))
            sums += (sums[-1] + rounds.reshape(-1, self.size).sum(1, np.int64).cumsum()).tolist()
        if not self._records.compiled.varies:
            return tokens // sums[1], tokens // sums[1] * sums[1]
        round_ = bisect_right(sums, tokens) - 1
        return round_, sums[round_]

    def _tokens_of_rounds(self, first: int, count: int) -> Array:
        return self.tokens(*self._at(np.arange(first * self.size, (first + count) * self.size)))
