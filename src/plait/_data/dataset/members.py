"""Which of a group's candidates some added values belong to."""

from __future__ import annotations

import numpy as np

from plait._core.errors import Error
from plait._core.ragged import Array, Ragged, ranges
from plait._data.dataset.record_set import RecordSet
from plait._encoding.fields.groups.group import GroupNode

_COLLECT_ALL = (
    "Collect them from a view that takes all members, as from with_spec() with pick='first' and a large count"
)


def check_covered(records: RecordSet, group: GroupNode, name: str, has_value: Array, offsets: Array) -> None:
    """Refuse values that lack a member. `has_value` is by candidate, and `offsets` has each record's bounds in it."""
    stored = records.locate(records.usable)
    starts, _ = group.candidates.of_records(records.arrays, stored)
    for role in range(len(group.takes)):
        members = group.candidates.drawable(records.arrays, stored, role)
        owners = records.usable.repeat(members.lengths)
        present = has_value[offsets[owners] + members.values - starts.repeat(members.lengths)]
        if not present.all():
            raise Error(
                f"{name!r} has no value for some members of {group.name!r} that an epoch may draw, first in record "
                f"{owners[present.argmin()]}. {_COLLECT_ALL}."
            )


def by_sizes(records: RecordSet, group: GroupNode, name: str, sizes: Array) -> Ragged:
    """Decide which candidates plain lists stand for: all of them in the file's order, or those of a fixed draw."""
    counts, drawn = candidate_counts(records, group)[records.usable], drawn_members(records, group, 0, 0)
    fits_file, fits_batch = np.array_equal(sizes, counts), np.array_equal(sizes, drawn.lengths)
    if fits_file and not (fits_batch and (drawn.values != ranges(0, sizes)).any()):
        return Ragged.from_lengths(ranges(0, sizes), sizes)
    if fits_file:
        raise Error(
            f"{name!r} may be in the file's order or in a batch's, which differ for {group.name!r}. Pass what collect "
            "returned as it is, or add the values to a view with neither a sort nor a random pick."
        )
    if fits_batch and not group.varies:
        return drawn
    wrong = int((sizes != counts).argmax())
    raise Error(
        f"{name!r} has {sizes[wrong]} values for record {records.usable[wrong]}, which has {counts[wrong]} members to "
        f"draw from. {_COLLECT_ALL}."
    )


def candidate_counts(records: RecordSet, group: GroupNode) -> Array:
    """Count each record's candidates. A skipped record has none."""
    counts = np.zeros(records.count, np.int64)
    counts[records.usable] = group.candidates.of_records(records.arrays, records.locate(records.usable))[1]
    return counts


def drawn_members(records: RecordSet, group: GroupNode, epoch: int, seed: int) -> Ragged:
    """Return, for each usable record, the indices of the candidates that a batch gets."""
    stored = records.locate(records.usable)
    members, _ = group.candidates.draw(records.arrays, stored, epoch, seed)
    starts, _ = group.candidates.of_records(records.arrays, stored)
    return Ragged(members.values - starts.repeat(members.lengths), members.offsets)
