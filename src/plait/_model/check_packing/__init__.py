"""Whether a model keeps packed sequences apart. torch is imported only when the check runs."""

from plait._model.check_packing.check import PackingCheck, check_packing

__all__ = ["PackingCheck", "check_packing"]
