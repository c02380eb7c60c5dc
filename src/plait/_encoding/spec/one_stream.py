"""One stream of a spec as a spec of its own."""

from __future__ import annotations

from typing import Any

from plait._core.errors import SpecError, show, suggest
from plait._encoding.fields import Group
from plait._encoding.fields.node import Field
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.keys import Declaration
from plait._input.adapters import Adapter


def only(declaration: Declaration, compiled: CompiledSpec, stream: str) -> dict[str, Any]:
    """A top-level stream reads the same records as before. A group's reads a table's rows, and keeps their ids."""
    streams = compiled.all_streams
    if not isinstance(stream, str) or stream not in streams:
        raise SpecError(f"The spec has no stream {show(stream)}. {suggest(stream, streams)}.")
    node, field = streams[stream], field_at(declaration, stream)
    if node.needs or getattr(field, "share_cut", False):
        cause = (
            f"borrows the tokens of {show(node.needs[0])}" if node.needs else "shares its cut with the other members"
        )
        raise SpecError(f"{stream!r} {cause}, so alone it would not have the same ids. Use the whole spec.")
    alone = {**declaration, "fields": {node.name: field}, "main": node.name, "outputs": None}
    if not node.where.in_group:
        return alone
    adapter = Adapter("table", {"of": compiled.adapter.name} if compiled.adapter else {})
    return alone | {"keep": (), "adapter": adapter, "new_tokens": None}


def field_at(declaration: Declaration, stream: str) -> Field:
    outer, _, inner = stream.partition(".")
    field = declaration["fields"][outer]
    return field.fields[inner] if isinstance(field, Group) else field
