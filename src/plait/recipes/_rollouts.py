"""The recipe for what a model has generated, whose ids must stay exactly as they were sampled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Unpack

import plait

if TYPE_CHECKING:
    from plait import Value
    from plait.recipes._options import LayoutOptions


def rollouts(
    *,
    values: Sequence[str] | Mapping[str, str | Value] = (),
    pad_id: int = 0,
    max_length: int | None = None,
    cut: Literal["never", "end"] = "never",
    keep: Sequence[str] = (),
    **options: Unpack[LayoutOptions],
) -> plait.Spec:
    """Train on ready token ids, as in reinforcement learning. A batch has the model's inputs, `labels` and the values.

    A record has `input_ids` with a `loss_mask` or a `completion_mask`, or else `prompt_ids` and `completion_ids`.
    Nothing is tokenized, so the recipe takes no tokenizer.

    Args:
        values: Columns with a number for the record, for each token, for each token of the completion, or for each
            token to learn. Each comes out as float32 in the shape of `labels`. A mapping gives them other names, and
            may hold a `Value` for another dtype or for vectors.
        pad_id: The id that fills a short row.
        max_length: The most tokens in a row. By default there is no limit.
        cut: Whether a longer rollout is a bad record, or loses its "end".
    """
    if isinstance(values, str) or not (isinstance(values, Mapping) or all(isinstance(name, str) for name in values)):
        raise plait.SpecError(
            "values must list columns, as in ['advantage'], or map names to columns or to Values, as in "
            "{'top_ids': Value('top_ids', 'int64', size=8)}."
        )
    by_name = values if isinstance(values, Mapping) else {name: name for name in values}
    stream = plait.Tokens(
        "input_ids", supervise="loss_mask", values=by_name, pad_id=pad_id, max_length=max_length, cut=cut, **options
    )
    columns = [value if isinstance(value, str) else value.column for value in by_name.values()]
    return plait.Spec({"rollout": stream}, keep=keep, adapter=plait.adapters.rollouts(values=columns))
