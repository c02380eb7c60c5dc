"""The spec: fields compiled into one way from records to columns, and one from columns to batches."""

from plait._spec.batch import Batch
from plait._spec.spec import Spec

__all__ = ["Batch", "Spec"]
