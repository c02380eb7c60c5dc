"""Several datasets in one training run, in set proportions.

`mix` checks the arguments, `quotas` turns the weights into amounts, and a `cycle` says which of a dataset's rows make
up its amount in each epoch. `mixture` is the engine's side of a `Mix`.
"""

from plait._data.mix.mix import Mix, mix
from plait._data.mix.mixture import Mixture

__all__ = ["Mix", "Mixture", "mix"]
