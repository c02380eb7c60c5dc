"""The small tensor operations that lead from a batch to a loss. They take the batch's own dicts, and need torch.

Before the model:
    _streams      Where a stream's sequences lie, and reading and writing at positions in it.
    _prefix       Putting vectors in front of each sequence.
Running the model:
    _apply        In length buckets, which `_recomputing` can checkpoint.
    _labels       For a function of the logits at its labels. `_logits` computes those, and `_label_function` calls it.
    _choices      For constrained answers.
After the model:
    _sequences    One vector or score for each sequence.
    _groups       A group's members side by side, and as in-batch negatives on all ranks.
    _spans        Answer spans, tags and entities in a record's text.
"""

from plait._model.repeats import repeat_rows
from plait.ops._apply import apply
from plait.ops._choices import allowed_log_probs, answer_log_probs, choice_scores, prefix_allowed_tokens_fn
from plait.ops._groups import gather_ranks, in_batch_targets, regroup
from plait.ops._labels import at_labels, label_log_probs
from plait.ops._prefix import prepend
from plait.ops._sequences import pool, sequence_scores
from plait.ops._spans import best_span, entities, word_tags
from plait.ops._streams import gather_at, scatter_at

__all__ = [
    "allowed_log_probs",
    "answer_log_probs",
    "apply",
    "at_labels",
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
