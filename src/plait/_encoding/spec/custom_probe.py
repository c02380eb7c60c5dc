"""A trial of a user's fields on the first records, which `prepare` makes before it looks for a store.

What the fields store for those records goes into the store's key. That notices a change which their code does not
show, as in a file that they read. The trial is made twice, to refuse a field that draws random numbers of its own.
"""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from plait._core.arrays import Arrays
from plait._core.errors import SpecError
from plait._core.hashing import fingerprint
from plait._core.ragged import Array
from plait._encoding.fields.custom import CustomNode
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.node import BatchContext, EncodeState
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.custom_code import code_digest
from plait._encoding.spec.encoders import adapted_items

PROBE_RECORDS = 64


def probe(compiled: CompiledSpec, records: Sequence[Any], today: datetime.date) -> list[str]:
    """Return a hash of each of the user's fields: of what it stores for these records, and of its code."""
    first, second = (_encode(compiled, records, today) for _ in range(2))
    digests = []
    for node in compiled.custom_nodes:
        stored, again = ({name: each for name, each in arrays.items() if node.owns(name)} for arrays in (first, second))
        if _digest(stored) != _digest(again):
            raise _not_repeatable(node, "encode", "Draw in lay_out(), from its keys")
        if _digest(_lay_out(node, stored)) != _digest(_lay_out(node, stored)):
            raise _not_repeatable(node, "lay_out", "Draw from its keys, as with np.random.default_rng(key)")
        digests.append(_digest(stored))
    # After the trial, since a field may fill a cache of its own when it first runs.
    return digests + [code_digest(kind, with_state=True) for kind in compiled.custom_classes]


def _encode(compiled: CompiledSpec, records: Sequence[Any], today: datetime.date) -> dict[str, Array]:
    items, state = adapted_items(compiled, records), EncodeState(today=today)
    arrays: dict[str, Array] = {}
    for node in compiled.nodes:
        inner = node.nodes if isinstance(node, GroupNode) else [node]
        if any(isinstance(each, CustomNode) for each in inner):
            arrays |= node.encode(items, state).arrays
    return arrays


def _lay_out(node: CustomNode, stored: Arrays) -> dict[str, Any]:
    """Lay out all the stored rows as one batch."""
    rows, out = np.arange(len(stored[node.key_array])), dict[str, Any]()
    node.lay_out(rows, BatchContext({**stored, node.ref_array: rows}, {}, epoch=0, seed=0, row_keys=rows), out)
    return out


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
