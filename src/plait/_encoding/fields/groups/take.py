"""Which members of a record's list go into a batch."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.errors import SpecError, show
from plait._core.ragged import Array, Ragged, offsets_of, owners, ranges
from plait._core.randomness import Epoch, draw_below, hash_with


@suggests_options
@dataclass(frozen=True)
class Take:
    """Members from one column of a record.

    Args:
        column: It holds one member, a list of them, or an object of parallel lists. A member is an object, or a bare
            value, which fields see as `text`. A mapping such as {"text": "neg", "score": "neg_scores"} names
            parallel columns.
        count: How many a batch gets; None for all.
        pick: The "first" ones, a window that moves on each epoch ("rotate"), or a fresh "random" sample.
        sort: A member's column to order by before the pick, with "-" in front for the highest first. Ties keep
            their order in the file.
        sort_first: Without it, the first `count` in the file are picked, and only then sorted.
        short: A list shorter than `count` stays short ("keep"), goes round again ("repeat") or is an "error".
        optional: A missing column is an empty list.
        table: If `tables=` gives this table, a member is that row of it which its id, or its bare value, names.
        ranks: Pick only among these ranks of the list, after any sort: (10, 50) is the 11th to the 50th, and
            (10, None) all from the 11th on.
        constants: Columns that all its members have, such as {"answer": "yes"} for a list of positives.
    """

    column: str | Mapping[str, str]
    count: int | None = None
    _: KW_ONLY
    pick: Literal["first", "rotate", "random"] = "first"
    sort: str | None = None
    sort_first: bool = True
    short: Literal["keep", "repeat", "error"] = "keep"
    optional: bool = False
    table: str | None = None
    ranks: Sequence[int | None] | None = None
    constants: Mapping[str, str | float] | None = None

    def __post_init__(self) -> None:
        if not self.column or not isinstance(self.column, str | Mapping):
            raise SpecError(f"A Take needs a column's name, or a mapping of names to columns, not {show(self.column)}.")
        if isinstance(self.column, Mapping):
            object.__setattr__(self, "column", dict(self.column))
        require_count("count", self.count, least=0, optional=True)
        if (self.count or 0) > sys.maxsize:
            raise SpecError(f"count is too large: {self.count}. None takes all.")
        require_one_of("pick", self.pick, ("first", "rotate", "random"))
        require_one_of("short", self.short, ("keep", "repeat", "error"))
        if self.constants is not None:
            values = self.constants.values() if isinstance(self.constants, Mapping) else [None]
            if not all(isinstance(value, str | int | float) for value in values):
                raise SpecError(f"constants must map columns to texts or numbers, not {show(self.constants)}.")
            object.__setattr__(self, "constants", dict(self.constants))
        if self.ranks is not None:
            object.__setattr__(self, "ranks", self._checked_ranks())

    def _checked_ranks(self) -> tuple[int | None, ...]:
        ranks = tuple(self.ranks) if isinstance(self.ranks, list | tuple) else ()
        if len(ranks) != 2:
            raise SpecError(f"ranks must be a start and a stop, such as (10, 50), not {show(self.ranks)}.")
        require_count("The start of ranks", ranks[0], least=0)
        width = max(self.count or 0, 1) if self.short == "error" else 1
        require_count("The stop of ranks", ranks[1], least=(ranks[0] or 0) + width, optional=True)
        if self.sort and not self.sort_first:
            raise SpecError("ranks count in the sorted list, and sort_first=False picks before that. Leave one out.")
        return ranks


class Picker:
    """Carries out a Take. A member's *rank* is its position in its list after any sort, counted from `first_rank`.

    Attributes:
        columns: The record's columns that hold the list. The first is the one that messages name.
        needed: How many members a list must have under short="error".
        varies: Whether epochs differ in what they pick.
    """

    def __init__(self, take: Take) -> None:
        self.take = take
        self.columns = [take.column] if isinstance(take.column, str) else list(take.column.values())
        self.sort_column = (take.sort or "").removeprefix("-")
        self.first_rank = (take.ranks[0] or 0) if take.ranks else 0
        self.needed = self.first_rank + max(take.count or 0, 1)
        self.varies = take.pick != "first" and bool(take.count)
        picks_the_first = take.pick == "first" and take.count is not None
        self.picks_before_sorting = bool(take.sort) and not take.sort_first and picks_the_first

    def stored_take(self) -> Take:
        """Drop the options that only draw. The count stays if it decides which records are bad, or what is sorted."""
        take = self.take
        if self.picks_before_sorting:
            return replace(take, short="error" if take.short == "error" else "keep")
        whole = replace(take, count=None, pick="first", sort_first=True, short="keep", ranks=None)
        return replace(whole, count=self.needed, short="error") if take.short == "error" else whole

    def available(self, lengths: Array) -> Array:
        """Return how many members of lists of these lengths lie within the Take's `ranks`."""
        ranks = self.take.ranks
        return lengths.clip(self.first_rank, ranks[1]) - self.first_rank if ranks else lengths

    def sizes(self, available: Array) -> Array:
        """Return how many members each record gets."""
        count = self.take.count
        if count is None:
            return available
        return np.where(available > 0, count, 0) if self.take.short == "repeat" else np.minimum(available, count)

    def pick(self, available: Array, turn: Epoch, keys: Array | None) -> Ragged:
        """Return the ranks that each record gets. "rotate" goes by the `turn`, and "random" by the records' `keys`."""
        take, sizes = self.take, self.sizes(available)
        ranks = ranges(turn % (1 << 31) * (take.count or 0) if take.pick == "rotate" else 0, sizes)
        if take.pick == "rotate" or take.short == "repeat":
            ranks %= available.repeat(sizes)
        if keys is not None:
            starts = offsets_of(available)[:-1]
            shuffled, own_start = _shuffled(starts, available, keys, take.count or 0), starts.repeat(sizes)
            ranks = shuffled[own_start + ranks] - own_start
        if take.sort and (self.varies or take.short == "repeat"):
            ranks = ranks[np.lexsort((ranks, owners(sizes)))]
        return Ragged.from_lengths(ranks + self.first_rank, sizes)


def _shuffled(starts: Array, available: Array, keys: Array, count: int) -> Array:
    """Make the first `count` steps of a Fisher-Yates shuffle of every record's members at once."""
    members = np.arange(int(available.sum()))
    for step in range(min(count, int(available.max(initial=0)) - 1)):
        live = (available > step + 1).nonzero()[0]
        here = starts[live] + step
        there = here + draw_below(hash_with(keys[live], step), available[live] - step)
        members[here], members[there] = members[there], members[here]
    return members


def checked_takes(given: Take | Sequence[Take], name: str) -> list[Take]:
    takes = [given] if isinstance(given, Take) else list(given)
    if not takes or not all(isinstance(take, Take) for take in takes):
        raise SpecError(f"The group {name!r} needs a list of Takes, not {show(given)}.")
    return takes


def takes_for_inference(takes: list[Take], first_is_optional: bool) -> list[Take]:
    """Take all members, in the file's order."""
    first, *others = (replace(take, count=None, pick="first", sort=None, short="keep", ranks=None) for take in takes)
    return [replace(first, optional=first.optional or first_is_optional), *others]
