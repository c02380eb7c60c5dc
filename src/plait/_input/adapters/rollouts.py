"""Rollouts: the ids that a model was given and those that it generated, with masks that say which to learn.

A record has whole rows, as TRL's asynchronous trainers keep them, or a prompt and a completion, as its GRPOTrainer
does. The adapter makes whole rows of both. It only marks padding, in `attention_mask`, and the field removes it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import numpy as np

from plait._core.errors import Fault, show
from plait._core.ragged import Array
from plait._input.adapters.base import BuiltIn
from plait._input.records import Adapted, Record, lookup, missing
from plait._input.token_lists import as_ids, as_mask, as_numbers
from plait._input.unread import Needed

_ANSWER_MASKS = ("loss_mask", "completion_mask")
_LOSS_MASKS = (*_ANSWER_MASKS, "tool_mask", "env_mask")  # the last two only take tools' results out of an answer
_PADDING_MASKS = (*_ANSWER_MASKS, "attention_mask")
_LONG_RUN = 4
_COLUMNS = ("input_ids", "attention_mask", "prompt_ids", "prompt_mask", "completion_ids", *_LOSS_MASKS)


def adapt_rollout(record: Record, *, values: Sequence[str], inference: bool) -> Adapted:
    """Give the record `input_ids` and one `loss_mask`, which marks the tokens that all its masks mark."""
    adapted = Adapted(record)
    adapted.used.update(_LOSS_MASKS)
    masks = [name for name in _LOSS_MASKS if record.get(name) is not None]
    has_both_sides = record.get("prompt_ids") is not None and record.get("completion_ids") is not None
    if has_both_sides or record.get("input_ids") is None:
        _join_sides(adapted, masks, values, inference)
    elif not masks or masks[0] not in _ANSWER_MASKS:
        if not inference:
            cure = "Give a loss_mask or a completion_mask, with 1 for each token to learn and 0 for the others"
            raise Fault("missing column", "loss_mask", f"it is missing, and the columns are {show(list(record))}", cure)
    elif len(masks) == 1:
        adapted["loss_mask"], adapted.names["loss_mask"] = record[masks[0]], masks[0]
    else:
        length = len(as_ids(record["input_ids"], "input_ids"))
        adapted["loss_mask"] = reduce(np.logical_and, (_mask_of(record, name, length) for name in masks))
    return adapted


def _join_sides(adapted: Adapted, masks: Sequence[str], values: Sequence[str], inference: bool) -> None:
    """Put the prompt before the completion, and extend all that covers only the completion over the prompt too."""
    record = adapted.source
    prompt, completion = _sides(record, inference)
    ids = np.concatenate([prompt, completion], dtype=np.uint32, casting="unsafe")
    if record.get("input_ids") is not None and not np.array_equal(as_ids(record["input_ids"], "input_ids"), ids):
        cure = "Leave out either it or those two, with Source(drop=)"
        raise Fault("unequal lists", "input_ids", "it is not prompt_ids followed by completion_ids", cure)

    learnt, real = np.zeros(len(ids), np.bool_), np.ones(len(ids), np.bool_)
    learnt[len(prompt) :] = True
    for name in masks:
        mask = _mask_of(record, name, len(completion), len(ids))
        if mask[: len(mask) - len(completion)].any():
            cure = "To learn those, give input_ids in place of prompt_ids and completion_ids"
            raise Fault("wrong mask", name, "it marks tokens of the prompt", cure)
        learnt[len(ids) - len(mask) :] &= mask
        if name == "completion_mask":  # its last zeros are padding, and any others are context for later tokens
            padding = int(mask[::-1].argmax()) if mask.any() else len(completion)
            real[len(ids) - padding :] = False
    if record.get("prompt_mask") is not None:
        real[: len(prompt)] = _mask_of(record, "prompt_mask", len(prompt))
        adapted.names["attention_mask"] = "prompt_mask"
    if record.get("attention_mask") is not None:
        real &= _mask_of(record, "attention_mask", len(ids))
    if not real[: len(prompt)].any():
        column = adapted.names.get("attention_mask", "attention_mask") if len(prompt) else "prompt_ids"
        cure = "Give the ids that the model was given. A prompt's mask has 1 for those, and 0 only for padding"
        raise Fault("no prompt", column, "it leaves the prompt without tokens", cure)

    for column in values:
        if not inference and (value := lookup(record, column)) is not None:
            numbers = adapted[column] = as_numbers(value, column)
            if numbers.shape[:1] == (len(completion),) and len(completion):
                adapted[column] = np.concatenate([np.zeros((len(prompt), *numbers.shape[1:]), numbers.dtype), numbers])
    adapted.update(input_ids=ids, attention_mask=real, loss_mask=learnt)
    adapted.names["input_ids"] = "completion_ids" if len(completion) else "prompt_ids"
    adapted.used.update(_COLUMNS)


def _sides(record: Record, inference: bool) -> tuple[Array, Array]:
    """Return the ids of the prompt and of the completion. In inference a record may lack the second."""
    prompt, completion = record.get("prompt_ids"), record.get("completion_ids")
    if prompt is None and completion is None:
        cure = "Give input_ids with a loss_mask, or prompt_ids and completion_ids. For text, use recipes.chat"
        raise Fault("missing column", "input_ids", f"it is missing, and the columns are {show(list(record))}", cure)
    if prompt is None or (completion is None and not inference):
        raise missing("prompt_ids" if prompt is None else "completion_ids", record)
    return as_ids(prompt, "prompt_ids"), as_ids([] if completion is None else completion, "completion_ids")


def _mask_of(record: Record, column: str, *lengths: int) -> Array:
    """Read a mask that has one of these lengths."""
    mask = as_mask(record[column], column)
    if len(mask) not in lengths:
        problem = f"its {len(mask)} entries do not line up with the {lengths[0]} tokens"
        raise Fault("unequal lists", column, problem, "Give it a 0 or a 1 for each token")
    return mask


def _unmasked_padding(records: Sequence[Record]) -> dict[int, Fault]:
    """Find completions that `generate` has padded to one length, and that have no mask to say so."""
    by_length: dict[int, dict[int, Array]] = defaultdict(dict)
    for index, record in enumerate(records):
        if record.get("completion_ids") is not None and all(record.get(name) is None for name in _PADDING_MASKS):
            ids = as_ids(record["completion_ids"], "completion_ids")
            by_length[len(ids)][index] = ids
    faults = {}
    cure = "End it at its stop token, or give a completion_mask, with 0 for padding and 1 for all that was generated"
    for length, completions in by_length.items():
        if length > _LONG_RUN and len(completions) > 1:
            for index in np.array(list(completions))[_seem_padded(np.stack(list(completions.values())))].tolist():
                problem = f"it seems to be padded with the id {completions[index][-1]}"
                faults[index] = Fault("padding without a mask", "completion_ids", problem, cure)
    return faults


def _seem_padded(rows: Array) -> Array:
    """Say which rows of one length end in padding. The id that pads is not known, and a model may repeat any id.

    So a long run at a row's end counts only if its id ends another row too and is never followed by another id, and
    if some row is without such a run, as the longest of a padded batch is.
    """
    last = rows[:, -1]
    is_suspect = (rows[:, -_LONG_RUN:] == last[:, None]).all(axis=1) & (rows[:, 0] != last)
    for token in np.unique(last[is_suspect]):
        is_token = rows == token
        is_followed = (is_token[:, :-1] & ~is_token[:, 1:]).any()
        if is_followed or is_token[:, -1].sum() < 2 or is_token[:, -2:].all():
            is_suspect[last == token] = False
    return is_suspect


ROLLOUTS = BuiltIn(
    adapt_rollout,
    _COLUMNS,
    # Near misses of these names are ordinary: `completion` beside `completion_ids`, or `rewards` beside `reward`.
    common_names=_COLUMNS,
    named_columns=lambda values: tuple(values),
    named_are_common=True,
    needed=Needed(always=frozenset({"pixel"}), in_training=frozenset({"mask", "labels"})),
    hints=dict.fromkeys(("reward", "rewards", "sampling_mask_counts"), "If the loss needs it, name it in values="),
    differs_in_inference=True,
    faults_among=_unmasked_padding,
)
