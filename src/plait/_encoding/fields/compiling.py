"""From the fields of a spec, or of a group, to their nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from plait._core.errors import SpecError, show, suggest
from plait._core.randomness import hash_with
from plait._encoding.fields.field import Field
from plait._encoding.fields.node import (
    ContentKeys,
    FieldArrays,
    Node,
    Placement,
    Request,
    compile_field,
    requests_of,
)
from plait._encoding.fields.streams.stream import Stream


def compile_fields(fields: Mapping[str, Field], scope: Placement, *, main: str | None = None) -> list[Node]:
    """Return the fields' nodes, each after the streams that it needs. The path of `scope` goes before their names."""
    _check_names(fields)
    placements = {name: Placement(scope.path + name, name == main, scope.new_tokens) for name in fields}
    requests = [request for name, field in fields.items() for request in requests_of(field, placements[name])]
    streams = [name for name, field in fields.items() if isinstance(field, Stream)]
    for request in requests:
        if request.stream not in streams:
            cure = suggest(request.stream, streams)
            raise SpecError(f"{request.by!r} needs the stream {request.stream!r}, which is not beside it. {cure}.")

    order, nodes = _order(list(fields), requests), dict[str, Node]()
    # Groups are compiled last, since `positives_of` may name any field beside them.
    for name in sorted(order, key=lambda name: hasattr(fields[name], "positives_of")):
        own_requests = [request for request in requests if request.stream == name]
        nodes[name] = compile_field(fields[name], replace(placements[name], requests=own_requests, beside=nodes))
    return [nodes[name] for name in order]


def _check_names(fields: Mapping[str, Field]) -> None:
    if not isinstance(fields, Mapping) or not fields:
        raise SpecError(f"Fields are a mapping of names to fields, such as {{'query': Text(...)}}, not {show(fields)}.")
    for name, field in fields.items():
        if not isinstance(name, str) or not name or "." in name or "/" in name:
            raise SpecError(f"A field's name is text without '.' or '/', not {show(name)}.")
        if not isinstance(field, Field):
            raise SpecError(f"{name!r} must be a Text, Chat, Group, Value or another field, not {show(field)}.")


def _order(names: list[str], requests: Sequence[Request]) -> list[str]:
    """Keep the declared order, except that a field comes after the streams that it needs."""
    ordered: list[str] = []
    while waiting := [name for name in names if name not in ordered]:
        blocked = {request.by for request in requests if request.stream not in ordered}
        ready = [name for name in waiting if name not in blocked]
        if not ready:
            raise SpecError(f"The streams {show(waiting)} borrow tokens from each other in a circle.")
        ordered.append(ready[0])
    return ordered


def require_unique(keys: list[str], scope: str) -> None:
    for number, key in enumerate(keys):
        if key in keys[:number]:
            raise SpecError(f"{scope} would hold two entries named {key!r}. Rename one field.")


def combine_keys(fields: list[FieldArrays], count: int) -> ContentKeys:
    """Hash each item over all its fields, and say whether any of them cut it."""
    keys, cut = np.zeros(count, np.uint64), np.zeros(count, np.bool_)
    for _, own in fields:
        if own is not None:
            keys, cut = hash_with(keys, own.keys), cut | own.cut
    return ContentKeys(keys, cut)
