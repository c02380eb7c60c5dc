"""What would go wrong in training, found before the first step."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from sentence_transformers.base.modules import Router
from sentence_transformers.base.trainer import BaseTrainer

from plait._core.errors import SpecError, show
from plait._dataset import RecordSet
from plait._fields.stream import StreamNode
from plait._mix import Mixture

_IDLE = {
    "prompts": "Put each prompt into the spec's template, as in query_template='query: {query}'",
    "router_mapping": "All columns take the model's default route",
    "max_length": "The spec's limits apply",
}


def calling_trainer() -> Any:
    """The trainer that is making a sampler, or None. It tells a sampler nothing of its arguments or its model."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "get_batch_sampler" and isinstance(frame.f_locals.get("self"), BaseTrainer)
    ):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def check_trainer(trainer: Any, data: RecordSet | Mixture) -> None:
    for name, cure in _IDLE.items():
        if getattr(trainer.args, name, None):
            warnings.warn(f"The training argument {name} has no effect on prepared data. {cure}.", stacklevel=3)
    bound = getattr(trainer.args.batch_sampler, "keywords", {})
    if overridden := [name for name in ("batch_size", "drop_last", "seed") if name in bound]:
        warnings.warn(
            f"The trainer's arguments override {show(overridden)} of the Sampler. For a mix, pass it batch_sizes=.",
            stacklevel=3,
        )
    if any(getattr(module, "query_expansion", None) for module in trainer.model.modules()):
        raise SpecError(
            "The model expands its queries with mask tokens as it tokenizes them, which prepared data would skip. "
            "Train it on texts, with the library's own collator."
        )
    if any(isinstance(module, Router) for module in trainer.model.modules()):
        warnings.warn("Prepared data names no route, so all columns take the Router's default one.", stacklevel=3)
    for records in data.datasets if isinstance(data, Mixture) else [data]:
        for difference in _unlike_encode(trainer.model, list(records.compiled.all_streams.values())):
            warnings.warn(f"Training will differ from encode: {difference}.", stacklevel=3)
    if isinstance(trainer.loss, dict):
        _check_losses(list(trainer.loss), data)


def _unlike_encode(model: Any, streams: list[StreamNode]) -> Iterator[str]:
    """What the model does to texts as it tokenizes them, and the spec does not."""
    has_prompt = any(node.prompt for node in streams)
    if not has_prompt and (getattr(model, "prompts", None) or {}).get(getattr(model, "default_prompt_name", None)):
        yield "the model has a default prompt, and no template opens with one. Put it there"
    pools_without_prompt = any(getattr(module, "include_prompt", True) is False for module in model.modules())
    if pools_without_prompt and any("prompt" in node.reads and not node.prompt for node in streams):
        yield "the model pools without its prompt, but one from a column is pooled. Write it into the template"
    limit = getattr(model, "max_seq_length", None)
    if limit and any((node.limit or limit) > limit for node in streams):
        yield f"the model cuts texts to {limit} tokens, and the spec allows more. Give both one limit"
    if any(getattr(module, "processing_kwargs", None) for module in model.modules()):
        yield "the model's processing_kwargs have no effect on prepared data. Give the spec the same options"


def _check_losses(names: list[str], data: RecordSet | Mixture) -> None:
    if not isinstance(data, Mixture):
        raise SpecError("Losses go by a dataset's name. Give it one, as in Records(plait.mix({name: data})).")
    if not data.separate and len(data.names) > 1:
        raise SpecError("Losses need batches of one dataset each. Pass separate=True to the mix.")
    if missing := [name for name in data.names if name not in names]:
        raise SpecError(f"Losses lacks {show(missing)}. Give one for each dataset of the mix.")


def check_group_sizes(records: RecordSet, where: str) -> None:
    """Each member of a group is a column, so all records of a batch must have as many."""
    stored = records.locate(records.usable)
    for group in records.compiled.groups:
        sizes = group.candidates.sizes(records.columns, stored)
        if (short := sizes < sizes.max()).any():
            lists = (
                group.candidates.available(records.columns, stored[short], role) for role in range(len(group.takes))
            )
            if all(counts.all() for counts in lists):
                cure = 'Pass short="repeat" to the recipe or the Take, or lower the group size'
            else:
                cure = 'Some have nothing for short="repeat" to repeat, so select() those into a dataset of their own'
            raise SpecError(
                f"sentence-transformers needs groups of one size, but {group.name!r}{where} has fewer than "
                f"{sizes.max()} members in {int(short.sum()):,} of {len(sizes):,} records. {cure}."
            )
