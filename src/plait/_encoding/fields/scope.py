"""The fields that share one set of rows: a spec's, or a group's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from plait._core.errors import SpecError, show, suggest
from plait._core.ragged import Array
from plait._core.randomness import hash_with
from plait._encoding.fields.node import BatchContext, Field, FieldColumns, FieldPath, Node, RowKeys
from plait._encoding.fields.stream import StreamNode


def compile_fields(fields: Mapping[str, Field], scope: FieldPath, *, main: str | None = None) -> list[Node]:
    """The nodes, each after the streams that it needs. The path of `scope` goes before their names."""
    if not isinstance(fields, Mapping) or not fields:
        raise SpecError(f"Fields are a mapping of names to fields, such as {{'query': Text(...)}}, not {show(fields)}.")
    waiting = {}
    for name, field in fields.items():
        if not isinstance(name, str) or not name or "." in name or "/" in name:
            raise SpecError(f"A field's name is text without '.' or '/', not {show(name)}.")
        if not isinstance(field, Field):
            raise SpecError(f"{name!r} must be a Text, Chat, Group, Value or another field, not {show(field)}.")
        waiting[name] = field._compile(replace(scope, path=scope.path + name, main=name == main))

    streams = {name: node for name, node in waiting.items() if isinstance(node, StreamNode)}
    for node in waiting.values():
        for need in node.needs:
            if need not in streams:
                raise SpecError(
                    f"{node.name!r} needs the stream {need!r}, which is not beside it. {suggest(need, streams)}."
                )
            streams[need].serve(node)
    ordered: dict[str, Node] = {}
    while waiting:
        ready = next((name for name, node in waiting.items() if ordered.keys() >= set(node.needs)), None)
        if ready is None:
            raise SpecError(f"The streams {show(list(waiting))} borrow tokens from each other in a circle.")
        ordered[ready] = waiting.pop(ready)
    return list(ordered.values())


def require_distinct(keys: list[str], scope: str) -> None:
    for number, key in enumerate(keys):
        if key in keys[:number]:
            raise SpecError(f"{scope} would hold two entries named {key!r}. Rename one field.")


def combine(fields: list[FieldColumns], count: int) -> RowKeys:
    """Each row's key over all its fields, and whether any of them cut it."""
    keys, cut = np.zeros(count, np.uint64), np.zeros(count, np.bool_)
    for _, own in fields:
        if own is not None:
            keys, cut = hash_with(keys, own.keys), cut | own.cut
    return RowKeys(keys, cut)


def lay_out_all(nodes: list[Node], rows: Array, batch: BatchContext, out: dict[str, Any]) -> dict[str, Any]:
    for node in nodes:
        node.lay_out(rows, batch, out)
    return out
