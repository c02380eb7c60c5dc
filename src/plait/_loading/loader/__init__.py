"""Deliver a plan's batches, and bring a model's outputs back into the source's order."""

from plait._loading.loader.collect import collect
from plait._loading.loader.loader import Loader
from plait._loading.loader.outputs import Outputs

__all__ = ["Loader", "Outputs", "collect"]
