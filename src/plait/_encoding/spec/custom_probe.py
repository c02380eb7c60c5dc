"""A trial of a user's fields on the first records, which `prepare` makes before it looks for a store.

What the fields store for those records goes into the store's key. That notices a change which their code does not
show, as in a file that they read. The trial also refuses a field that breaks one of the rules of `Field`.
"""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from plait._core.arrays import Arrays
from plait._core.errors import Fault, SpecError
from plait._core.hashing import fingerprint
from plait._core.ragged import Array
from plait._encoding.fields.custom import CustomNode
from plait._encoding.fields.custom_checks import is_users_own
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.node import BatchContext, EncodeState
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.custom_code import code_digest
from plait._encoding.spec.encoders import adapted_items
from plait._input.images import StoredImage

PROBE_RECORDS = 64


class Probe(NamedTuple):
    """What a spec's own fields are in one process. A worker must have the same, or it would make other batches.

    Attributes:
        code: A hash of each class. A process imports those as it unpickles them.
        results: A hash of what each field gives for a few records.
    """

    code: dict[type, str]
    results: list[str]

    def difference(self, other: Probe) -> str | None:
        """Say what a worker with the `other` probe has wrong, and the cure."""
        if self == other:
            return None
        kinds = [kind for kind in self.code if self.code[kind] != other.code.get(kind)] or list(self.code)
        return (
            f"A worker has other code for {' or '.join(kind.__name__ for kind in kinds)} than the main process, or "
            "other global values. It does not see what is set under `if __name__ == '__main__'`, so make such values "
            "options of the field"
        )


def probe_encoding(compiled: CompiledSpec, records: Sequence[Any], today: datetime.date) -> Probe:
    arrays = _encode(compiled, records, today)
    return Probe(_code(compiled), [_digest(_owned(node, arrays)) for node in _users_nodes(compiled)])


def probe_layout(compiled: CompiledSpec, arrays: Arrays) -> Probe:
    return Probe(_code(compiled), [_digest(_lay_out(node, arrays)) for node in _users_nodes(compiled)])


def check_rules(compiled: CompiledSpec, records: Sequence[Any], today: datetime.date) -> None:
    arrays, again = (_encode(compiled, records, today) for _ in range(2))
    for node in _users_nodes(compiled):
        if _digest(_owned(node, arrays)) != _digest(_owned(node, again)):
            raise _not_repeatable(node, "encode", "Draw in lay_out(), from its keys")
        if _digest(_lay_out(node, arrays)) != _digest(_lay_out(node, arrays)):
            raise _not_repeatable(node, "lay_out", "Draw from its keys, as with np.random.default_rng(key)")
        _require_counted(node, arrays)

    first, last, backwards = (_encode(compiled, some, today) for some in (records[:1], records[-1:], records[::-1]))
    for node in _users_nodes(compiled):
        _require_same_alone(node, first, arrays)
        _require_same_alone(node, last, backwards)


def _users_nodes(compiled: CompiledSpec) -> list[CustomNode]:
    """List the nodes to try. plait's own fields need no trial, and that of an `Image` would decode many images."""
    return [node for node in compiled.custom_nodes if is_users_own(node.field)]


def _code(compiled: CompiledSpec) -> dict[type, str]:
    return {kind: code_digest(kind) for kind in compiled.custom_classes}


def _encode(compiled: CompiledSpec, records: Sequence[Any], today: datetime.date) -> dict[str, Array]:
    items, state = adapted_items(compiled, records), EncodeState(today=today)
    arrays: dict[str, Array] = {}
    for node in compiled.nodes:
        inner = node.nodes if isinstance(node, GroupNode) else [node]
        if any(each in _users_nodes(compiled) for each in inner):
            arrays |= node.encode(items, state).arrays
    return arrays


def _owned(node: CustomNode, arrays: Arrays) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if node.owns(name)}


def _first_rows(node: CustomNode, arrays: Arrays) -> Array:
    return np.arange(min(len(arrays[node.key_array]), PROBE_RECORDS))


def _lay_out(node: CustomNode, arrays: Arrays) -> dict[str, Any]:
    """Lay out the first stored rows as one batch."""
    rows, out = _first_rows(node, arrays), dict[str, Any]()
    try:
        node.lay_out(rows, BatchContext({**arrays, node.ref_array: rows}, {}, epoch=0, seed=0, row_keys=rows), out)
    except Fault as fault:  # an image that cannot be decoded is left for its batch, which names the record
        if isinstance(fault.__cause__, ValueError):
            raise fault.__cause__ from None
    return out


def _require_same_alone(node: CustomNode, alone: Arrays, among_others: Arrays) -> None:
    """Refuse a field that stores one thing for a record `alone`, and another when it is the first of many."""
    if not len(alone[node.key_array]) or not len(among_others[node.key_array]):
        return
    one, other = (node.stored(arrays, np.zeros(1, np.int64)) for arrays in (alone, among_others))
    for name in one.keys() & other.keys():
        if not _is_nearly_equal(one[name][0], other[name][0]):
            raise SpecError(
                f"{type(node.field).__name__}.encode() gave another {name!r} for a record alone than among others, so "
                "a store would differ from collate(). Pad, and scale by other records, in lay_out()."
            )


def _is_nearly_equal(one: Any, other: Any) -> bool:
    """Floats may differ in their last bits, since a matrix product is summed in another order for one row."""
    if isinstance(one, StoredImage | None):
        return bool(one == other)
    if not one.size and not other.size:
        return True
    if one.shape != other.shape or one.dtype.kind != "f":
        return np.array_equal(one, other)
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=0.01 * scale, equal_nan=True)


def _require_counted(node: CustomNode, arrays: Arrays) -> None:
    """Refuse an entry that grows with a record, and is wider than all that `lengths` counts for that record."""
    rows = _first_rows(node, arrays)
    lengths = sum(node.lengths({**arrays, node.ref_array: rows}, rows).values(), np.zeros_like(rows))
    try:
        batches = [node.call_lay_out(arrays, row, row.astype(np.uint64)) for row in rows[:, None]]
    except Fault:
        return
    widths = [_widths(batch if isinstance(batch, dict) else {node.name: batch}) for batch in batches]
    for own, length in zip(widths, lengths.tolist(), strict=True):
        for name, width in own.items():
            if width > length and (name == "input_ids" or any(other.get(name) != width for other in widths)):
                raise SpecError(
                    f"{type(node.field).__name__}.lay_out() made {name!r} {width} wide for a record that lengths() "
                    f"counts as {length}, so batches would be over their budget. Have lengths() return the most that "
                    "each record can take."
                )


def _widths(entries: Mapping[str, Any]) -> dict[str, int]:
    return {name: entry.shape[1] for name, entry in entries.items() if np.ndim(entry) == 2 and len(entry) == 1}


def _digest(value: Any) -> str:
    if isinstance(value, dict):
        return fingerprint({str(key): _digest(inner) for key, inner in value.items()})
    array = np.asarray(value)
    return fingerprint(array.dtype.str, array.shape, xxhash.xxh3_128_hexdigest(array.tobytes()))


def _not_repeatable(node: CustomNode, method: str, cure: str) -> SpecError:
    return SpecError(
        f"{type(node.field).__name__}.{method}() gave two different results for the same records, so no run with it "
        f"could be repeated or resumed. {cure}."
    )
