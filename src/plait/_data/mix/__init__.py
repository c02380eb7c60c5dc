"""Several datasets in one training run, in set proportions."""

from plait._data.mix.mix import Mix, mix, mixture_of
from plait._data.mix.mixture import Mixture

__all__ = ["Mix", "Mixture", "mix", "mixture_of"]
