"""Ready specs for common jobs. Each is a short function over the public fields, to use as it is or to copy.

Every recipe takes `keep`, the columns to hand on in `batch.info.raw`, and the layout options of a stream.
"""

from plait.recipes._constrained import constrained
from plait.recipes._context import compression, context
from plait.recipes._documents import masked_lm, pretraining
from plait.recipes._generation import chat, preference, seq2seq
from plait.recipes._multiple_choice import multiple_choice
from plait.recipes._ranking import ranking, retrieval
from plait.recipes._reranking import reranking
from plait.recipes._spans import extraction, tagging
from plait.recipes._text import text

__all__ = [
    "chat",
    "compression",
    "constrained",
    "context",
    "extraction",
    "masked_lm",
    "multiple_choice",
    "preference",
    "pretraining",
    "ranking",
    "reranking",
    "retrieval",
    "seq2seq",
    "tagging",
    "text",
]
