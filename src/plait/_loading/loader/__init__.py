"""Delivering a plan's batches, and bringing a model's outputs back into the source's order.

A `loader` keeps count of where it is, and asks a `PlanSource` (in `source`) for all else. `dataset_source` and
`mix_source` implement that as a `whole_source`, each with its `plans` and its saved `state`, and `streaming` does for
data that is read as it goes. `delivery` builds a plan's batches, in the `background` if asked.

`collect` runs a model over a `whole_epoch`, and returns `outputs`. `per_token` finds out
whether those have an entry for each token. `collect_labels` puts values for each label into files instead, which
`exchange` gets to every rank, and returns `label_outputs`. `micro_batches` plans one update in memory, with no
loader, and `same_records` checks that the ranks were given the same.
"""

from plait._loading.loader import dataset_source, mix_source  # noqa: F401  # each registers itself with `plan_source`
from plait._loading.loader.collect import collect
from plait._loading.loader.loader import Loader
from plait._loading.loader.micro_batches import micro_batches
from plait._loading.loader.outputs import Outputs
from plait._loading.loader.streaming import source as streaming_source  # noqa: F401

__all__ = ["Loader", "Outputs", "collect", "micro_batches"]
