"""From what a user gives `with_values(..., per="label")` to the values of each sequence's labels."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Error, show
from plait._core.ragged import Array, Ragged, offsets_of, ranges
from plait._data.dataset.members import by_sizes, candidate_counts, check_covered
from plait._data.dataset.provenance import CollectedLabels, Leaf, collected_of, refuse_per_token, require_same_records
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.spilling import SpilledPiece, ValueWriter, are_nan, from_tensor
from plait._data.dataset.values import as_array
from plait._data.store.joining import in_blocks
from plait._data.store.spill import Spill
from plait._encoding.spec.added import AddedName
from plait._encoding.spec.batch import MODEL_INPUTS
from plait._encoding.spec.label_stream import LabelStream
from plait._encoding.spec.label_values import ABSENT, LabelValues, PerLabel

_TOKENS_AT_ONCE = 1 << 18
_UNCHECKED = "iter(outputs)"


class DatasetLabels(NamedTuple):
    """A dataset's labels in one stream. `LabelValues` explains `offsets`, and `LabelStream.measure` the rest."""

    offsets: Array
    counts: Array
    has_first: Array
    keys: Array

    @classmethod
    def of(cls, records: RecordSet, stream: LabelStream) -> DatasetLabels:
        arrays, node = records.arrays, stream.node
        if stream.group:
            rows = ranges(*stream.group.candidates.of_records(arrays, records.locate(records.usable)))
        else:
            rows = records.find(slice(None)).of(node, arrays)
        _, lengths = node.starts_and_lengths(arrays, node.stored_rows(arrays, rows))
        blocks = [stream.measure(arrays, rows[run]) for run in in_blocks(lengths, _TOKENS_AT_ONCE)]
        if not blocks:
            raise Error("No record has a member, so there are no labels for values to belong to. Check group=.")
        return cls(sequence_offsets(records, stream), *map(np.concatenate, zip(*blocks, strict=True)))

    def record_of(self, sequence: int | np.integer[Any]) -> int:
        return int(self.offsets.searchsorted(sequence, "right")) - 1


def sequence_offsets(records: RecordSet, stream: LabelStream) -> Array:
    """Return the bounds of each record's sequences. A skipped record has none."""
    if stream.group:
        return offsets_of(candidate_counts(records, stream.group))
    return offsets_of(np.bincount(records.row_records, minlength=records.count))


def read_per_label(records: RecordSet, given: Mapping[str, Any], group: str | None, stream: str | None) -> PerLabel:
    added, measured = {}, dict[str, DatasetLabels]()
    for name, values in given.items():
        source = collected_of(values)
        collected = source.labels if source else None
        own = _stream_for(records, name, collected, group, stream)
        if own.node.name not in measured:
            measured[own.node.name] = DatasetLabels.of(records, own)
        labels = measured[own.node.name]
        require_same_records(records, name, values, _UNCHECKED)
        if collected:
            found = _of_collected(name, collected, labels)
        else:
            refuse_per_token(name, values)
            found = _of_entries(records, own, labels, name, values)
        lacks_firsts = ((found.counts == labels.counts) & labels.has_first).any()
        added[AddedName(group, name)] = replace(found, stream=own.node.name, lacks_firsts=bool(lacks_firsts))
    return added


def _stream_for(
    records: RecordSet, name: str, collected: CollectedLabels | None, group: str | None, stream: str | None
) -> LabelStream:
    """Find the stream. For collected values that is by default the one with the name that it had then."""
    if collected is None:
        return LabelStream(records.compiled, group, stream)
    if not isinstance(collected.values, Leaf):
        raise Error(
            f"{name!r} holds several outputs for each label. Take them apart with outputs.unzip(), and add each "
            "under a name."
        )
    if (collected.group is None) != (group is None):
        raise Error(f"{name!r} was collected with group={collected.group!r}. Pass the same here.")
    before = collected.values.values.stream
    if stream is None and (before if group is None else f"{group}.{before}") in records.compiled.all_streams:
        stream = before
    return LabelStream(records.compiled, group, stream)


def check_per_label(records: RecordSet) -> None:
    """Refuse a name that is taken, and values that some batch would lack."""
    compiled = records.compiled
    names = [each.name for each in (*records.added, *records.per_label)]
    for (group, name), values in records.per_label.items():
        stream = LabelStream(compiled, group, values.stream)
        if compiled.outputs is not None:  # such a batch has no groups, so all values stand at its top
            is_taken = name in compiled.outputs or names.count(name) > 1
        else:
            is_taken = name in (stream.group.member_entries if stream.group else compiled.entries)
        if is_taken or name in MODEL_INPUTS:
            raise Error(f"The batch holds {name!r} already, or a model would take it. Choose another name.")
        if stream.group:
            check_covered(records, stream.group, name, values.counts != ABSENT, values.offsets)
        if values.lacks_firsts and stream.is_target and stream.shows_firsts:
            raise Error(
                f"{name!r} has no value for the first label of {values.stream!r}, which a decoder predicts too. Give "
                "it one, or collect it from batches that are padded on the right."
            )


def _of_collected(name: str, collected: CollectedLabels, labels: DatasetLabels) -> LabelValues:
    leaf: Leaf = collected.values
    if not np.array_equal(leaf.values.offsets, labels.offsets):
        where = "whose records have other rows or members, or of which others were skipped"
    elif (differs := (collected.keys != labels.keys) & (leaf.values.counts != ABSENT)).any():
        where = f"with other tokens or labels, first in record {labels.record_of(differs.argmax())}"
    elif leaf.nan_record is not None:
        raise _is_nan(name, leaf.nan_record)
    else:
        return leaf.values
    raise Error(
        f"{name!r} was collected from a dataset {where}. Collect it from one with the same tokenizer, template and "
        f"max_length, or pass {_UNCHECKED} if you know that the labels line up."
    )


def _of_entries(records: RecordSet, stream: LabelStream, labels: DatasetLabels, name: str, given: Any) -> LabelValues:
    """Write an array for each record, or in a group for each member, and divide those among the sequences."""
    spill = Spill.create()
    writer, written, sizes = ValueWriter(spill, "values", repr(name)), array("q"), []
    for number, entry in _usable_entries(records, name, given):
        arrays = _items(name, number, entry) if stream.group else [entry]
        sizes.append(len(arrays))
        for values in (_as_values(name, number, each) for each in arrays):
            # An empty list has no shape or type for the others to agree with.
            written.extend(writer.append(values, np.array([len(values)]))[0].tolist() if len(values) else (0, 0, 0))
    if not writer.files:
        raise Error(f"{name!r} holds no value. Give each record one for each of its labels.")

    # The sequences that each array is for.
    if stream.group:
        drawn = by_sizes(records, stream.group, name, np.array(sizes))
        chosen = labels.offsets[records.usable].repeat(sizes) + drawn.values
        sequences = Ragged(chosen, np.arange(len(chosen) + 1))
    else:
        sequences = Ragged.from_lengths(np.arange(len(labels.keys)), np.diff(labels.offsets)[records.usable])
    pieces, starts, lengths = np.array(written).reshape(-1, 3).T
    counts = _counts_that_fit(name, stream, labels, sequences, lengths)
    moves = (starts - offsets_of(lengths)[:-1]).repeat(sequences.lengths)
    spans = np.tile(np.array([0, 0, ABSENT]), (len(labels.keys), 1))
    spans[sequences.values] = np.stack([pieces.repeat(sequences.lengths), offsets_of(counts)[:-1] + moves, counts], 1)
    return LabelValues(stream.node.name, [SpilledPiece(spill, file) for file in writer.files], spans, labels.offsets)


def _counts_that_fit(name: str, stream: LabelStream, labels: DatasetLabels, sequences: Ragged, lengths: Array) -> Array:
    """Return how many values each sequence has. Either all have one for a label at their first token, or none has."""
    without = labels.counts[sequences.values]
    ways = [without + labels.has_first[sequences.values], without]
    totals = [Ragged(counts, sequences.offsets).reduce(np.add) for counts in ways]
    wrong = [own != lengths for own in totals]
    nearest = min((0, 1) if stream.shows_firsts else (1, 0), key=lambda way: int(wrong[way].sum()))
    if not wrong[nearest].any():
        return ways[nearest]
    entry = int(wrong[nearest].argmax())
    record, member = labels.record_of(sequences[entry][0]), "a member of " if stream.group else ""
    raise Error(
        f"{name!r} has {lengths[entry]} values for {member}record {record}, which has {totals[nearest][entry]} labels. "
        "Give one for each label that is not -100, in order, as collect does with per='label'."
    )


def _usable_entries(records: RecordSet, name: str, given: Any) -> Iterator[tuple[int, Any]]:
    """Yield the number and the entry of each usable record. `given` is read once, since it may be an iterator."""
    wanted = f"{name!r} must have an entry for each of the {records.count:,} records, skipped ones included"
    if not _is_list(given):
        raise Error(f"{wanted}, not {show(given)}.")
    is_usable, count = records.are_usable(np.arange(records.count)), 0
    for count, entry in enumerate(islice(given, records.count + 1), 1):
        if count > records.count:
            raise Error(f"{wanted}. It has more.")
        if is_usable[count - 1] and entry is None:
            raise Error(f"{name!r} has None for record {count - 1}, which was not skipped. Give it values.")
        if is_usable[count - 1]:
            yield count - 1, entry
    if count < records.count:
        raise Error(f"{wanted}. It has {count:,}.")


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping) and getattr(value, "ndim", 1) > 0


def _items(name: str, number: int, entry: Any) -> list[Any]:
    if not _is_list(entry):
        raise Error(f"{name!r} must have a list for record {number}, with an array for each member, not {show(entry)}.")
    return list(entry)


def _as_values(name: str, number: int, entry: Any) -> Array:
    values = from_tensor(entry) if hasattr(entry, "detach") else as_array(name, entry)
    if not values.ndim:
        raise Error(f"{name!r} has one number where record {number} needs one for each label. Leave per= out.")
    if are_nan(values).any():
        raise _is_nan(name, number)
    return values


def _is_nan(name: str, record: int) -> Error:
    return Error(f"{name!r} is NaN for a label of record {record}. Give it a number, or select() the other records.")
