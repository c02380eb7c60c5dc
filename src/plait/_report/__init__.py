"""What a model will see of a dataset: gathered once into plain data, then shown as text, JSON or a page."""

from plait._report.report import Report, inspect, print_batch

__all__ = ["Report", "inspect", "print_batch"]
