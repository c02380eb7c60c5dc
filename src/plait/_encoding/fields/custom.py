"""The node that runs a user's own field: it calls the methods of `Field`, and checks and stores what they return."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import Error, Fault, SpecError, show
from plait._core.footprint import Footprint
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged, offsets_of, owners
from plait._core.randomness import Epoch, epoch_salt, hash_with
from plait._encoding.fields.custom_arrays import StoredValues, from_store, hash_rows, row_shape, to_store
from plait._encoding.fields.custom_checks import (
    check_field_class,
    check_held_stream,
    checked_entries,
    checked_lengths,
    checked_rows,
    is_custom,
)
from plait._encoding.fields.field import Field
from plait._encoding.fields.items import Items, SomeItems
from plait._encoding.fields.node import (
    BatchContext,
    ContentKeys,
    EncodeState,
    FieldArrays,
    Node,
    Placement,
    compile_field,
    requests_of,
)
from plait._encoding.fields.streams.stream import Stream, StreamNode

_TARGET_KEYS = ("label", "labels", "shift_labels")


@compile_field.register(Field)
class CustomNode(Node):
    """Stores a row for each good item, which `.ref` leads to, so the field's code never sees a faulty one.

    Under the name "noisy", `encode` returning {"ids": [[7, 8], [9]]} stores "noisy.ids.values" = [7, 8, 9] with its
    offsets. What `lengths` returns is stored too, so a planner never reads more than that.

    Attributes:
        streams: The nodes of the streams that the field reads, by the names that it gave them.
    """

    is_slow_to_lay_out = True

    def __init__(self, declared: Field, where: Placement) -> None:
        super().__init__(where)
        check_field_class(declared)
        self.field = declared.for_inference() if where.inference else declared
        if not is_custom(self.field):
            raise SpecError(f"{type(declared).__name__}.for_inference() must return a field of your own.")
        self.varies = self.field.varies
        sources = self._sources()
        self._may_lack = set(self.field.may_lack())
        self._columns = {name: source for name, source in sources.items() if isinstance(source, str)}
        self.streams = {
            name: self._compile_stream(name, source) for name, source in sources.items() if isinstance(source, Stream)
        }
        reads = {column: name in self._may_lack for name, column in self._columns.items()}
        self.reads = reads | {column: lacks for node in self.streams.values() for column, lacks in node.reads.items()}
        self.also_reads = tuple(column for node in self.streams.values() for column in node.also_reads)
        with_windows = [node for node in self.streams.values() if node.row_bounds]
        if len(with_windows) > 1:
            raise SpecError(f"{self.name!r} may read only one stream that makes several rows of a record.")
        self._windowed = with_windows[0] if with_windows else None
        self.row_bounds = f"{self.path}.rows.offsets" if with_windows else None
        self.key_array, self.ref_array = f"{self.path}.key", f"{self.path}.ref"
        self._lock = threading.Lock()  # `prepare` encodes on several threads, which a user's code need not expect

    def _sources(self) -> Mapping[str, str | Field]:
        reads = self.field.reads()
        sources = {name: name for name in reads} if isinstance(reads, list | tuple) else reads
        if not isinstance(sources, Mapping) or not all(isinstance(each, str | Stream) for each in sources.values()):
            raise SpecError(
                f"{self._method('reads')} must return a list of columns, or a mapping of names to columns and streams, "
                f"not {show(reads)}."
            )
        return sources

    def _compile_stream(self, name: str, stream: Stream) -> StreamNode:
        where = Placement(f"{self.path}.{name}", new_tokens=self.where.new_tokens)
        check_held_stream(stream, name, self.name)
        if requests_of(stream, where):
            raise SpecError(f"{name!r} is read by the field {self.name!r}, so it can borrow no other stream's tokens.")
        return cast(StreamNode, compile_field(stream, where))

    def _method(self, name: str) -> str:
        return f"{type(self.field).__name__}.{name}()"

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        records, sizes, cut = self._read(items, state)
        rows = SomeItems(items, owners(sizes).tolist())
        good = np.array([row for row in range(len(rows)) if rows.owner(row) not in rows.faults], np.int64)
        with self._lock:
            good, stored, lengths = self._encode_good_rows(records, good, rows)
            if len(good):
                np.logical_or.at(cut, owners(sizes)[good], self.field.are_cut(stored))

        arrays = {f"{self.path}.{name}.lengths": each for name, each in lengths.items()}
        for name, values in stored.items():
            arrays |= to_store(f"{self.path}.{name}.values", values)
        like_tokens = {name: values for name, values in stored.items() if self._is_like_tokens(values)}
        arrays[self.key_array] = hash_rows(like_tokens or stored, len(good))
        seen = state.deduplicator(self.path)
        refs, keys = np.zeros(len(rows), np.int32), np.zeros(len(rows), np.uint64)
        refs[good], keys[good] = seen.assign(None, len(good))[0], arrays[self.key_array]
        seen.extend(arrays[self.key_array], np.zeros(len(good), np.bool_), {}, {})
        arrays[self.ref_array] = refs
        if self.row_bounds:
            arrays[self.row_bounds] = offsets_of(sizes)
            keys = ContentKeys(keys, cut.repeat(sizes)).folded(arrays[self.row_bounds]).keys
        return FieldArrays(arrays, ContentKeys(keys, cut) if self.has_tokens(arrays) else None)

    def _is_like_tokens(self, values: StoredValues) -> bool:
        """Say whether the values tell records apart as tokens do. What a `Value` could hold may be a label instead.

        If labels counted, `split` would put one text on both sides whenever its labels differ.
        """
        return isinstance(values, Ragged) or values.ndim > (1 if self.streams else 2)

    def has_tokens(self, arrays: Arrays) -> bool:
        stored = self.stored(arrays, np.zeros(0, np.int64))
        return bool(self.streams) or any(map(self._is_like_tokens, stored.values()))

    def stored(self, arrays: Arrays, stored_rows: Array) -> dict[str, StoredValues]:
        """Return what `Field.encode` gave for these rows."""
        names = {*self._names(arrays, ".values"), *self._names(arrays, ".values.offsets")}
        return {name: from_store(arrays, f"{self.path}.{name}.values", stored_rows) for name in sorted(names)}

    def _read(self, items: Items, state: EncodeState) -> tuple[dict[str, Any], Array, Array]:
        """Return what `reads` names for each row, how many rows each item has, and whether a stream cut the item."""
        sizes, cut, ids = np.ones(len(items), np.int64), np.zeros(len(items), np.bool_), {}
        own_state = EncodeState(fast=state.fast, today=state.today)  # the streams' own arrays are not stored
        for name, node in self.streams.items():
            arrays, keys = node.encode(items, own_state)
            if node is self._windowed:
                sizes = np.diff(arrays[node.names.row_bounds])
            stored = node.stored_rows(arrays, np.arange(sizes.sum() if node is self._windowed else len(items)))
            ids[name] = Ragged(arrays[node.names.ids].astype(np.int32), arrays[node.names.offsets]).take(stored)
            cut |= keys.cut if keys else False

        item_of_row = owners(sizes)
        records: dict[str, Any] = {
            name: each if self.streams[name] is self._windowed else each.take(item_of_row) for name, each in ids.items()
        }
        for name, column in self._columns.items():
            values = items.column(column, inherit=name not in self._may_lack)
            for item, value in enumerate(values):
                if value is None and name not in self._may_lack:
                    items.fail_missing(item, column)
            records[name] = [values[item] for item in item_of_row.tolist()]
        return records, sizes, cut

    def _encode_good_rows(
        self, records: Mapping[str, Any], chosen: Array, rows: Items
    ) -> tuple[Array, dict[str, StoredValues], dict[str, Array]]:
        """Return the rows that the field did not refuse, with what it stores for them and their lengths."""
        for find_bad_rows in (self._report_refused, self._report_odd_shapes):
            try:
                return chosen, *self._call_encode(records, chosen)
            except Error:
                raise
            except ValueError:
                find_bad_rows(records, chosen, rows)
            chosen = np.array([row for row in chosen.tolist() if rows.owner(row) not in rows.faults], np.int64)
        return chosen, *self._call_encode(records, chosen)

    def _report_odd_shapes(self, records: Mapping[str, Any], chosen: Array, rows: Items) -> None:
        """Find the rows that are fine alone, but cannot be stacked with most of the others."""
        alone = (self._call_encode(records, row)[0] for row in chosen[:, None])
        shapes = [str({name: row_shape(values) for name, values in stored.items()}) for stored in alone]
        [(usual, _)] = Counter(shapes).most_common(1)
        for row, shape in zip(chosen.tolist(), shapes, strict=True):
            if shape != usual:
                rows.fail(row, self._refusal(f"it gives the shapes {shape}, and most records give {usual}"))

    def _refusal(self, why: str) -> Fault:
        column = next(iter(self.reads)) if len(self.reads) == 1 else None
        problem = f"{self._method('encode')} refused it: {why}"
        cure = "Correct it, or skip such records with on_error='skip'"
        return Fault(f"refused by {type(self.field).__name__}", column, problem, cure)

    def _report_refused(self, records: Mapping[str, Any], chosen: Array, rows: Items) -> None:
        """Halve the rows until those for which `encode` raises ValueError stand alone."""
        try:
            self._call_encode(records, chosen)
        except Error:
            raise
        except ValueError as error:
            if len(chosen) > 1:
                for half in np.array_split(chosen, 2):
                    self._report_refused(records, half, rows)
                return
            rows.fail(int(chosen[0]), self._refusal(str(error).rstrip(".")))

    def _call_encode(
        self, records: Mapping[str, Any], chosen: Array
    ) -> tuple[dict[str, StoredValues], dict[str, Array]]:
        if not len(chosen):
            return {}, {}
        given = {
            name: values.take(chosen) if isinstance(values, Ragged) else [values[row] for row in chosen.tolist()]
            for name, values in records.items()
        }
        stored = checked_rows(self.field.encode(given), len(chosen), self._method("encode"))
        return stored, checked_lengths(self.field.lengths(stored), len(chosen), self._method("lengths"))

    def _names(self, arrays: Arrays, ending: str) -> list[str]:
        """List the field's own names for the stored arrays that end so. Only the field's code knows them otherwise."""
        start = f"{self.path}."
        names = (name.removeprefix(start).removesuffix(ending) for name in arrays if name.startswith(start))
        return sorted(name for name in names if "." not in name and f"{start}{name}{ending}" in arrays)

    def owns(self, array: str) -> bool:
        return array.startswith(f"{self.path}.")

    def check_stored(self, arrays: Arrays) -> None:
        """Refuse a store for which `encode` or `lengths` did not give the same names and forms in every call."""
        count = len(arrays[self.key_array])
        for name, array in arrays.items():
            if not self.owns(name) or name in (self.ref_array, self.row_bounds) or f"{name}.offsets" in arrays:
                continue
            if len(array) - name.endswith(".offsets") != count:
                raise SpecError(
                    f"{type(self.field).__name__} gave {name.split('.')[1]!r} for some records and not for others, or "
                    "now as one array and now as a list. Return the same names in the same form from every call."
                )

    def content_keys(self, arrays: Arrays, rows: Array) -> Array:
        if self.row_bounds is None:
            return arrays[self.key_array].take(arrays[self.ref_array].take(rows))
        refs = Ragged(arrays[self.ref_array], arrays[self.row_bounds]).take(rows)
        keys = arrays[self.key_array].take(refs.values)
        return ContentKeys(keys, np.zeros(len(keys), np.bool_)).folded(refs.offsets).keys

    def lengths(self, arrays: Arrays, rows: Array) -> dict[str, Array]:
        """Return what `Field.lengths` said of these rows."""
        stored = arrays[self.ref_array].take(rows)
        return {name: arrays[f"{self.path}.{name}.lengths"].take(stored) for name in self._names(arrays, ".lengths")}

    def footprints(self, arrays: Arrays, rows: Array, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        lengths = self.lengths(arrays, rows)
        return {f"{self.path}/{name}": Footprint(np.ones_like(each), each, each) for name, each in lengths.items()}

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        if not len(rows):  # a group with no member in this batch
            out[self.name] = self._entries_of_no_rows(batch.arrays)
            return
        stored_rows, keys = batch.arrays[self.ref_array].take(rows), None
        if self.varies and batch.row_keys is not None:
            contents = hash_with(batch.row_keys, batch.arrays[self.key_array].take(stored_rows))
            keys = hash_with(contents, epoch_salt(batch.seed, batch.epoch, "field", self.path))
        entries = self.call_lay_out(batch.arrays, stored_rows, keys)

        by_name = entries if isinstance(entries, dict) else {self.name: entries}
        self._require_within_budget(by_name, self.lengths(batch.arrays, rows))
        if batch.filler:
            for key in by_name.keys() & _TARGET_KEYS:
                if (target := np.asarray(by_name[key])).dtype.kind in "iu":
                    by_name[key] = np.full_like(target, IGNORED, None if target.dtype.kind == "i" else np.int64)
        out[self.name] = by_name if isinstance(entries, dict) else by_name[self.name]

    def call_lay_out(self, arrays: Arrays, stored_rows: Array, keys: Array | None) -> Any:
        entries = self.field.lay_out(self.stored(arrays, stored_rows), keys if self.varies else None)
        return checked_entries(entries, self._method("lay_out"))

    def _entries_of_no_rows(self, arrays: Arrays) -> Any:
        """Lay out any one row and drop it, so that the batch has its usual keys and the user's code never sees none."""
        if not len(arrays[self.key_array]):
            return {}
        return _emptied(self.call_lay_out(arrays, np.zeros(1, np.int64), np.zeros(1, np.uint64)))

    def _require_within_budget(self, entries: Mapping[str, Any], lengths: Mapping[str, Array]) -> None:
        for name in entries.keys() & lengths.keys():
            shape, longest = np.shape(entries[name]), int(lengths[name].max())
            if len(shape) == 2 and shape[0] == len(lengths[name]) and shape[1] > longest:
                raise SpecError(
                    f"{self._method('lay_out')} made {name!r} {shape[1]} wide, but lengths() gave at most {longest}, "
                    "so batches would be over their budget. Have it return the most that each record can take."
                )


def _emptied(entries: Any) -> Any:
    if isinstance(entries, dict):
        return {key: _emptied(inner) for key, inner in entries.items()}
    return entries[:0] if np.ndim(entries) else entries
