"""The spec: fields compiled into one way from records to columns, and one from columns to batches."""

from plait._encoding.spec.batch import Batch
from plait._encoding.spec.spec import Spec

__all__ = ["Batch", "Spec"]
