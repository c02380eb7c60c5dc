"""What a model will see of a dataset: gathered once into plain data, then shown as text, JSON or a page."""

from plait._report.report import Report, batch_text, inspect

__all__ = ["Report", "batch_text", "inspect"]
