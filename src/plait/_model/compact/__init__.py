"""Computing each distinct token once. torch is imported only when a model is compacted."""

from plait._model.compact.entry import Savings, compact, savings

__all__ = ["Savings", "compact", "savings"]
