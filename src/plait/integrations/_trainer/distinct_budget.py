"""Refuse a budget of distinct tokens where a step would compute far more, and so run out of memory."""

from __future__ import annotations

from typing import Any

from plait._core.errors import Error
from plait._data.dataset.record_set import NamedDatasets
from plait._encoding.spec.sharing import counts_prefixes_once
from plait._model.anatomy import backbones_of
from plait._model.compact.sharing import why_prefixes_are_not_shared
from plait._model.forwards import installed

_OPENING = 'With count="distinct", a batch may hold many times max_tokens'


def require_compact(model: Any, rows: NamedDatasets, *, training: bool) -> None:
    """Require a model that skips padding and, if the budget counts on it, shares prefixes."""
    counts_on_sharing = any(counts_prefixes_once(records.compiled) for records in rows.named_datasets.values())
    if not counts_on_sharing and all(map(installed, backbones_of(model).values())):
        return
    if reason := why_prefixes_are_not_shared(model, training=training):
        raise Error(f"{_OPENING}, and all of that would be computed: {reason}")


def refuse_ineffective(args: Any, *, needs_all_logits: bool) -> None:
    """Refuse a way of training that computes every token, even in a model that could share them."""
    if args.neftune_noise_alpha:
        raise Error(f'{_OPENING}, and NEFTune gives each token its own noise. Leave it out, or pass count="padded".')
    if needs_all_logits:
        raise Error(
            f"{_OPENING}, and this loss needs logits for all of that. Pass a loss_fn that uses ops.label_log_probs or "
            'ops.at_labels, or pass count="padded".'
        )
