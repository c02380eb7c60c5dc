"""How the sequences of one stream sit in a batch: a row each, or end to end."""

from plait._layouts.layout import Canvas, Layout, Packed

__all__ = ["Canvas", "Layout", "Packed"]
