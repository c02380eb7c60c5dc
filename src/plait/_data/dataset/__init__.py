"""From a source and a spec to a stored dataset, from a folder back to that dataset, and views of it.

preparing, building     Find the store for an input, or build it. `tables` does so for its tables
table_store             A store of one table alone, for a streaming dataset
running, encoding       The parts of a build, on threads or on an executor. `totals` adds them up
dataset                 `Dataset` and `concat`
record_set              The engine's side of a dataset. `stored`, `views` and `concatenation` implement it
splitting, values       What `split` and `with_values` do
provenance, members     Which records some outputs were collected from, and which members of a group
label_values, spilling  What `with_values` does for each label, and how such values get into files
saving, subsets, saved  `save` writes a view's own arrays as a store, and `load` opens that
summary, migrations     What became of every record, and what stores of earlier revisions lack
"""

from plait._data.dataset.dataset import Dataset, concat, load_store, require_dataset
from plait._data.dataset.preparing import prepare_store
from plait._data.dataset.record_set import RecordSet, RowSource
from plait._data.dataset.summary import Skipped, Summary

__all__ = [
    "Dataset",
    "RecordSet",
    "RowSource",
    "Skipped",
    "Summary",
    "concat",
    "load_store",
    "prepare_store",
    "require_dataset",
]
