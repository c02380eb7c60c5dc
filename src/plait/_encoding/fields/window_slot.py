"""Which slot of a template has windows, and whether its stream can have them."""

from __future__ import annotations

from plait._core.errors import SpecError
from plait._encoding.fields.rendered import RenderedNode
from plait._encoding.text.template import Column, Template


def window_column(template: Template, node: RenderedNode) -> str | None:
    """None if no slot has windows."""
    columns = [piece for segment in template.segments for piece in segment if isinstance(piece, Column)]
    windows = [column for column in columns if column.slot.cut == "window"]
    if not windows:
        return None
    if len(windows) > 1 or node.context:
        raise SpecError(f"{node.name!r} may have one slot with windows, once in its template, and none with chunks.")
    if node.where.in_group:
        raise SpecError(f"{node.name!r} is in a group, whose members have one row each. Give it no cut='window'.")
    if node.limit is None:
        raise SpecError(f"The windows of {node.name!r} need a size, and its tokenizer has no limit. Pass max_length.")
    [(name, slot)] = windows
    if slot.overlap + template.frames[len(template.segments) - 1].size >= node.limit:
        raise SpecError(
            f"overlap={slot.overlap} leaves a window of {node.limit} tokens no room to move on. "
            "Lower it, or raise max_length."
        )
    return name
