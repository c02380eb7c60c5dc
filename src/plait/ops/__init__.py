"""The small tensor operations that lead from a batch to a loss. They take the batch's own dicts, and need torch."""

from plait._model.buckets.repeats import repeat_rows
from plait.ops._apply import apply
from plait.ops._choices import allowed_log_probs, answer_log_probs, choice_scores, prefix_allowed_tokens_fn
from plait.ops._groups import in_batch_targets, regroup
from plait.ops._labels import label_log_probs
from plait.ops._positions import gather_at, scatter_at
from plait.ops._prefix import prepend
from plait.ops._ranks import gather_ranks
from plait.ops._sequences import pool, sequence_scores
from plait.ops._spans import best_span, entities, word_tags

__all__ = [
    "allowed_log_probs",
    "answer_log_probs",
    "apply",
    "best_span",
    "choice_scores",
    "entities",
    "gather_at",
    "gather_ranks",
    "in_batch_targets",
    "label_log_probs",
    "pool",
    "prefix_allowed_tokens_fn",
    "prepend",
    "regroup",
    "repeat_rows",
    "scatter_at",
    "sequence_scores",
    "word_tags",
]
