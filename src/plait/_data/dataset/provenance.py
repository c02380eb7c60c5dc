"""What `collect` notes on its outputs, so that `with_values` puts none on another record, member or token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from plait._core.errors import Error
from plait._core.hashing import array_fingerprint
from plait._core.ragged import Array, Ragged, ranges
from plait._data.dataset.members import drawn_members
from plait._data.dataset.record_set import RecordSet
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.spec.label_values import LabelValues

_COLLECTED = "_plait_collected"


class CandidateIdentity(NamedTuple):
    """What tells one group's candidates from another's.

    Attributes:
        tokens: A fingerprint of all their tokens.
        lists: The columns that they come from, in order.
        sizes: A fingerprint of how many each record has in each of those.
        is_adapted: Whether a recipe gave the columns those names, and not the file.
    """

    tokens: str
    lists: list[str]
    sizes: str
    is_adapted: bool

    @classmethod
    def of(cls, records: RecordSet, group: GroupNode) -> CandidateIdentity:
        arrays, stored = records.arrays, records.locate(records.usable)
        starts, counts = group.candidates.of_records(arrays, stored)
        sizes = [group.candidates.of_role(arrays, stored, role)[1] for role in range(len(group.takes))]
        filled = [role for role, own in enumerate(sizes) if own.any()]
        return cls(
            tokens=array_fingerprint(records.usable, counts, group.member_keys(arrays, ranges(starts, counts))),
            lists=[group.list_names[role] for role in filled],
            sizes=array_fingerprint(records.usable, *(sizes[role] for role in filled)),
            is_adapted=records.compiled.adapter is not None,
        )

    def match(self, other: CandidateIdentity) -> bool:
        """Compare leniently: a teacher has other tokens than its student, and may know the lists by other names."""
        has_same_lists = self.lists == other.lists or self.is_adapted != other.is_adapted
        return (self.sizes == other.sizes and has_same_lists) or self.tokens == other.tokens


class CollectedLabels(NamedTuple):
    """Outputs that were collected for each label.

    Attributes:
        values: A `Leaf`, or tuples and dicts of them, as `fn` returned them.
        keys: The hash of each sequence, as in `DatasetLabels`.
    """

    values: Any
    group: str | None
    keys: Array


class Leaf:
    """One of the things that `fn` returned, with whether it was a tensor, and the first record in which it is NaN."""

    def __init__(self, values: LabelValues, is_tensor: bool, nan_record: int | None) -> None:
        self.values, self.is_tensor, self.nan_record = values, is_tensor, nan_record


class Collected(NamedTuple):
    """What some outputs were collected from.

    Attributes:
        drawn: Which of a group's `candidates` each usable record's outputs belong to.
        is_per_token: Says whether they have an entry for each token, or None if it cannot tell.
        labels: The outputs themselves, if they were collected for each label.
    """

    fingerprints: set[str]
    candidates: CandidateIdentity | None = None
    drawn: Ragged | None = None
    is_per_token: Callable[[], bool | None] | None = None
    labels: CollectedLabels | None = None

    @classmethod
    def of(cls, records: RecordSet, group: str | None, epoch: int, seed: int) -> Collected:
        node = next((each for each in records.compiled.groups if each.name == group), None)
        if node is None:  # a batch's chunks are a group too, but no field
            return cls(_fingerprints(records))
        return cls(
            _fingerprints(records), CandidateIdentity.of(records, node), drawn_members(records, node, epoch, seed)
        )


def remember(outputs: object, collected: Collected) -> None:
    vars(outputs)[_COLLECTED] = collected


def collected_of(outputs: object) -> Collected | None:
    return getattr(outputs, _COLLECTED, None)


def require_same_records(records: RecordSet, name: str, outputs: object, unchecked: str) -> None:
    """Refuse outputs of other records. `unchecked` is how a user passes them all the same."""
    collected = collected_of(outputs)
    if collected and collected.fingerprints.isdisjoint(_fingerprints(records)):
        raise Error(
            f"{name!r} was collected from other records, or from these in another order. Collect it from these, "
            f"or pass {unchecked} if you know that they line up."
        )


def refuse_per_token(name: str, outputs: object) -> None:
    collected = collected_of(outputs)
    is_per_token = collected.is_per_token() if collected and collected.is_per_token else False
    if is_per_token is False:
        return
    cause = "has an entry for each token" if is_per_token else "is as wide as its batches, so it may be for each token"
    raise Error(
        f"{name!r} {cause}, and would not line up with a batch of another width or layout. Pass per='label' to both "
        "collect and with_values. If it is one vector for each record, pass list(outputs)."
    )


def _fingerprints(records: RecordSet) -> set[str]:
    """Datasets have the same records if they agree in any of these hashes: of their input, or of their tokens."""
    tokens = array_fingerprint(records.usable, records.content_keys(records.usable))
    return {records.input_fingerprint, records.fingerprints["data"], tokens}
