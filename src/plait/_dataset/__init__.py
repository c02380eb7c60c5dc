"""From a source and a spec to a stored dataset, from a folder back to that dataset, and views of it."""

from plait._dataset.dataset import Dataset, concat, load, records_of
from plait._dataset.preparing import prepare
from plait._dataset.record_set import RecordSet
from plait._dataset.summary import Skipped, Summary

__all__ = ["Dataset", "RecordSet", "Skipped", "Summary", "concat", "load", "prepare", "records_of"]
