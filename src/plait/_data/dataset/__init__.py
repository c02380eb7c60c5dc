"""From a source and a spec to a stored dataset, from a folder back to that dataset, and views of it."""

from plait._data.dataset.dataset import Dataset, concat, load, records_of
from plait._data.dataset.preparing import prepare
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.summary import Skipped, Summary

__all__ = ["Dataset", "RecordSet", "Skipped", "Summary", "concat", "load", "prepare", "records_of"]
