"""What would go wrong in training, found before the first step."""

from __future__ import annotations

import inspect
from typing import Any

from sentence_transformers.base.trainer import BaseTrainer

from plait._core.errors import SpecError, show
from plait._data.dataset import RecordSet
from plait._data.dataset.record_set import RowSource
from plait._data.mix import Mixture
from plait.integrations.sentence_transformers._encoding import check_model

_IDLE = {
    "prompts": "Put each prompt into the spec's template, as in query_template='query: {query}'",
    "max_length": "Give the spec those limits",
}


def calling_trainer() -> Any:
    """The trainer that is making a sampler, or None. It tells a sampler nothing of its arguments or its model."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == "get_batch_sampler" and isinstance(frame.f_locals.get("self"), BaseTrainer)
    ):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def check_trainer(trainer: Any, data: RowSource) -> None:
    for name, cure in _IDLE.items():
        if getattr(trainer.args, name, None):
            raise SpecError(f"The training argument {name} would have no effect on prepared data. {cure}.")
    bound = getattr(trainer.args.batch_sampler, "keywords", {})
    if overridden := [name for name in ("batch_size", "drop_last", "seed") if name in bound]:
        raise SpecError(
            f"The trainer's arguments would override {show(overridden)} of the Sampler. Set them there. "
            "For a mix, pass the Sampler batch_sizes=."
        )
    routes = getattr(trainer.data_collator, "router_mapping", None) or {}
    if (asked := getattr(trainer.args, "router_mapping", None)) and asked != routes:
        raise SpecError(
            "The trainer gives router_mapping only to a collator of its own, so no column would take its route. "
            f"Pass Collator(router_mapping={show(asked)})."
        )
    check_model(trainer.model, data, routes)
    if isinstance(trainer.loss, dict):
        _check_losses(list(trainer.loss), data)


def _check_losses(names: list[str], data: RowSource) -> None:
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
        sizes = group.candidates.sizes(records.arrays, stored)
        if (short := sizes < sizes.max()).any():
            lists = (
                group.candidates.available(records.arrays, stored[short], role) for role in range(len(group.takes))
            )
            if all(counts.all() for counts in lists):
                cure = 'Pass short="repeat" to the recipe or the Take, or lower the group size'
            else:
                cure = 'Some have nothing for short="repeat" to repeat, so select() those into a dataset of their own'
            raise SpecError(
                f"sentence-transformers needs groups of one size, but {group.name!r}{where} has fewer than "
                f"{sizes.max()} members in {int(short.sum()):,} of {len(sizes):,} records. {cure}."
            )
