"""Deliver a plan's batches, and bring a model's outputs back into the source's order."""

from plait._loader.collect import collect
from plait._loader.loader import Loader
from plait._loader.outputs import Outputs

__all__ = ["Loader", "Outputs", "collect"]
