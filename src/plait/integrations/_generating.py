"""`predict_with_generate`: what a model writes for the prompts of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait._core.padding import IGNORED


def generation_options(args: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `generate`: those of the training arguments, and over them the call's own."""
    options = {"num_beams": getattr(args, "generation_num_beams", None)}
    if given.get("max_new_tokens") is None:
        options["max_length"] = getattr(args, "generation_max_length", None)
    return {name: value for each in (options, given) for name, value in each.items() if value is not None}


def generate(model: Any, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[Tensor, Tensor | None]:
    """The generated ids, and the right ones if the batch has them. A causal model's leave out the prompt."""
    if "input_ids" not in inputs or "cu_seq_lens_q" in inputs or "shift_labels" in inputs:
        raise Error(
            "predict_with_generate needs a main stream that is padded and not shifted. "
            "Evaluate on data.with_spec() with layout='padded', or pass predict_fn."
        )
    ids, mask, labels = inputs["input_ids"], inputs["attention_mask"], inputs.get("labels")
    if model.config.is_encoder_decoder:
        return model.generate(input_ids=ids, attention_mask=mask, **options), labels
    ids, mask, labels = _prompts_and_answers(ids, mask.bool(), labels)
    return model.generate(input_ids=ids, attention_mask=mask.long(), **options)[:, ids.shape[1] :], labels


def padding_id(model: Any, options: Mapping[str, Any]) -> int:
    """What `generate` puts behind a row that has ended."""
    config = options.get("generation_config") or model.generation_config
    ids = (options.get(name, getattr(config, name)) for name in ("pad_token_id", "eos_token_id"))
    return int(torch.as_tensor(next((each for each in ids if each is not None), 0)).flatten()[0])


def _prompts_and_answers(ids: Tensor, real: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each row up to its last answer, padded on the left, and that answer. A row with no labels is all prompt."""
    if labels is not None:
        columns, is_label = torch.arange(ids.shape[1], device=ids.device), labels != IGNORED
        opens_an_answer = is_label & ~torch.nn.functional.pad(is_label[:, :-1], (1, 0))
        starts = torch.where(is_label.any(1), (opens_an_answer * columns).amax(1), len(columns))[:, None]
        labels, _ = _moved(labels, is_label & (columns >= starts), IGNORED, to_the_end=False)
        real = real & (columns < starts)
        if not real.any(1).all():
            raise Error("A row is all labels, so it has no prompt to generate from. Supervise only its answer.")
    return *_moved(ids, real, 0, to_the_end=True), labels


def _moved(values: Tensor, kept: Tensor, fill: int, *, to_the_end: bool) -> tuple[Tensor, Tensor]:
    """The kept values of each row, side by side, and their mask."""
    counts = kept.sum(1, keepdim=True)
    mask = torch.arange(int(counts.max()), device=values.device) < counts
    mask = mask.flip(1) if to_the_end else mask
    return torch.full_like(mask, fill, dtype=values.dtype).masked_scatter(mask, values[kept]), mask
