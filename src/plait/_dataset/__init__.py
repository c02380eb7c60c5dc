"""From a source and a spec to a stored dataset, and from a folder back to that dataset."""

from plait._dataset.dataset import Dataset, load
from plait._dataset.preparing import prepare
from plait._dataset.summary import Skipped, Summary

__all__ = ["Dataset", "Skipped", "Summary", "load", "prepare"]
