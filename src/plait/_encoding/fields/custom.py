"""The node that runs a user's own field: it calls the methods of `Field`, and checks and stores what they return."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import Error, Fault, SpecError, show
from plait._core.footprint import Footprint
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged, offsets_of, owners
from plait._core.randomness import Epoch, epoch_salt, hash_with
from plait._encoding.fields.custom_arrays import (
    IMAGES,
    ImageList,
    StoredValues,
    from_store,
    hash_rows,
    identities_of_rows,
    take_rows,
    to_store,
)
from plait._encoding.fields.custom_calls import FieldCaller, method_name
from plait._encoding.fields.custom_checks import (
    check_field_class,
    check_held_stream,
    checked_entries,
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
from plait._encoding.fields.reading import read_images
from plait._encoding.fields.streams.stream import Stream, StreamNode
from plait._encoding.fields.subjects import first_subjects, rows_of_records
from plait._input.images import StoredImage, first_image_keys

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
        self._image_names = set(self.field.reads_images())
        if not self._image_names <= self._columns.keys():
            raise SpecError(f"{method_name(self.field, 'reads_images')} must list columns that reads() names.")
        self.reads_images = bool(self._image_names)
        self.subject_names = (self.path.replace("/", "."),) if self.reads_images else ()
        self.array_columns = [column for name, column in self._columns.items() if name in self.field.reads_arrays()]
        self.media_columns = {*self.array_columns, *(self._columns[name] for name in self._image_names)}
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
        self._caller = FieldCaller(self.field, next(iter(self.reads)) if len(self.reads) == 1 else None)
        self._lock = threading.Lock()  # `prepare` encodes on several threads, which a user's code need not expect

    def _sources(self) -> Mapping[str, str | Field]:
        reads = self.field.reads()
        sources = {name: name for name in reads} if isinstance(reads, list | tuple) else reads
        if not isinstance(sources, Mapping) or not all(isinstance(each, str | Stream) for each in sources.values()):
            raise SpecError(
                f"{method_name(self.field, 'reads')} must return a list of columns, or a mapping of names to "
                f"columns and streams, not {show(reads)}."
            )
        return sources

    def _compile_stream(self, name: str, stream: Stream) -> StreamNode:
        where = Placement(f"{self.path}.{name}", new_tokens=self.where.new_tokens)
        check_held_stream(stream, name, self.name)
        if requests_of(stream, where):
            raise SpecError(f"{name!r} is read by the field {self.name!r}, so it can borrow no other stream's tokens.")
        return cast(StreamNode, compile_field(stream, where))

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        records, sizes, cut = self._read(items, state)
        rows = SomeItems(items, owners(sizes).tolist())
        good = np.array([row for row in range(len(rows)) if rows.owner(row) not in rows.faults], np.int64)
        with self._lock:
            good, stored, lengths = self._caller.encode_good_rows(records, good, rows)
            if len(good):
                np.logical_or.at(cut, owners(sizes)[good], self.field.are_cut(stored))

        like_tokens = {name: values for name, values in stored.items() if self._is_like_tokens(values)}
        seen = state.deduplicator(self.path)
        refs, keys = np.zeros(len(rows), np.int32), np.zeros(len(rows), np.uint64)
        keys[good] = hash_rows(like_tokens or stored, len(good))
        refs[good], firsts = seen.assign(identities_of_rows(stored, len(good)), len(good))
        new = np.array(firsts, np.int64)

        arrays = {f"{self.path}.{name}.lengths": each[new] for name, each in lengths.items()}
        for name, values in stored.items():
            arrays |= to_store(f"{self.path}.{name}", values if len(new) == len(good) else take_rows(values, new))
        arrays[self.key_array] = keys[good[new]]
        seen.extend(arrays[self.key_array], np.zeros(len(new), np.bool_), {}, {})
        arrays[self.ref_array] = refs
        if self.row_bounds:
            arrays[self.row_bounds] = offsets_of(sizes)
            keys = ContentKeys(keys, cut.repeat(sizes)).folded(arrays[self.row_bounds]).keys
        return FieldArrays(arrays, ContentKeys(keys, cut) if self.has_tokens(arrays) else None)

    def _is_like_tokens(self, values: StoredValues) -> bool:
        """Say whether the values tell records apart as tokens do. What a `Value` could hold may be a label instead.

        If labels counted, `split` would put one text on both sides whenever its labels differ.
        """
        return isinstance(values, Ragged | ImageList) or values.ndim > (1 if self.streams else 2)

    def has_tokens(self, arrays: Arrays) -> bool:
        stored = self.stored(arrays, np.zeros(0, np.int64))
        return bool(self.streams) or self.reads_images or any(map(self._is_like_tokens, stored.values()))

    def stored(self, arrays: Arrays, stored_rows: Array) -> dict[str, StoredValues]:
        """Return what `Field.encode` gave for these rows."""
        names = {name for ending in (".values", ".values.offsets", IMAGES) for name in self._names(arrays, ending)}
        return {name: from_store(arrays, f"{self.path}.{name}", stored_rows) for name in sorted(names)}

    def images(self, arrays: Arrays, rows: Array) -> list[list[StoredImage]]:
        stored = self.stored(arrays, arrays[self.ref_array].take(rows)) if self.reads_images else {}
        lists = [values for values in stored.values() if isinstance(values, ImageList)]
        return [[image for own in lists if (image := own[row])] for row in range(len(rows))]

    def subjects(self, arrays: Arrays, rows: Array) -> dict[str, Array]:
        if not (names := self._names(arrays, IMAGES) if self.reads_images else []):
            return {name: np.zeros(len(rows), np.uint64) for name in self.subject_names}
        own = rows_of_records(arrays, self.row_bounds, rows)
        stored = arrays[self.ref_array].take(own.values)
        keys = np.stack([first_image_keys(arrays, f"{self.path}.{name}{IMAGES}", stored) for name in names], 1)
        return dict.fromkeys(self.subject_names, first_subjects(Ragged(keys.ravel(), own.offsets * len(names))))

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
            if name in self._may_lack:
                values = items.column(column, inherit=False)
            else:
                values = items.media_column(column) if column in self.media_columns else items.column(column)
            if name in self._image_names:
                values = read_images(items, column, values)
            for item, value in enumerate(values):
                if value is None and name not in self._may_lack:
                    items.fail_missing(item, column)
            records[name] = [values[item] for item in item_of_row.tolist()]
        return records, sizes, cut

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
        try:
            entries = self.call_lay_out(batch.arrays, stored_rows, keys)
        except Error:
            raise
        except (ValueError, Fault) as error:
            raise self._caller.refusal(error, "lay_out") from error

        by_name = entries if isinstance(entries, dict) else {self.name: entries}
        self._require_within_budget(by_name, self.lengths(batch.arrays, rows))
        if batch.filler:
            for key in by_name.keys() & _TARGET_KEYS:
                if (target := np.asarray(by_name[key])).dtype.kind in "iu":
                    by_name[key] = np.full_like(target, IGNORED, None if target.dtype.kind == "i" else np.int64)
        out[self.name] = by_name if isinstance(entries, dict) else by_name[self.name]

    def call_lay_out(self, arrays: Arrays, stored_rows: Array, keys: Array | None) -> Any:
        entries = self.field.lay_out(self.stored(arrays, stored_rows), keys if self.varies else None)
        return checked_entries(entries, method_name(self.field, "lay_out"))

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
                    f"{method_name(self.field, 'lay_out')} made {name!r} {shape[1]} wide, but lengths() gave at "
                    f"most {longest}, so batches would be over their budget. Have it return the most that each record "
                    "can take."
                )


def _emptied(entries: Any) -> Any:
    if isinstance(entries, dict):
        return {key: _emptied(inner) for key, inner in entries.items()}
    return entries[:0] if np.ndim(entries) else entries
