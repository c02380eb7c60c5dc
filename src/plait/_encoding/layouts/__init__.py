"""How the sequences of one stream sit in a batch: padded to a row each, or packed end to end."""

from plait._encoding.layouts.layout import Layout, LayoutSettings
from plait._encoding.layouts.packed import Packed

__all__ = ["Layout", "LayoutSettings", "Packed"]
