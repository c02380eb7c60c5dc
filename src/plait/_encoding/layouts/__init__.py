"""How the sequences of one stream sit in a batch: a row each, or end to end."""

from plait._encoding.layouts.layout import Layout, LayoutSettings
from plait._encoding.layouts.packed import Packed

__all__ = ["Layout", "LayoutSettings", "Packed"]
