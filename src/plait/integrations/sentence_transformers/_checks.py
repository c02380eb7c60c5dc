"""Refuse, before the first step, a trainer that would ignore a setting, or a model whose `encode` differs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sentence_transformers
from sentence_transformers.base.modules import Router

from plait._core.errors import SpecError, show
from plait._data.dataset.record_set import RecordSet, RowSource
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.fields.streams.text import is_text
from plait.integrations._tokenizers import tokenizer_difference
from plait.integrations.sentence_transformers._collator import route_of
from plait.integrations.sentence_transformers._library import HAS_MULTI_VECTOR, require_column_keys, require_settings

# The names under which `encode_query` and `encode_document` look for a prompt.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class _ModelInput(NamedTuple):
    """A stream of a dataset. Its `task` is "query" or "document" where the spec or a route tells them apart."""

    name: str
    node: StreamNode
    longest: int
    route: str | None
    task: str | None


def check_trainer(trainer: Any, rows: RowSource) -> None:
    """Make all the checks. A model that lacks the spec's prompts gets them."""
    require_settings()
    require_column_keys(trainer)
    if type(trainer.data_collator) is trainer.data_collator_class:
        raise SpecError("The library's own collator takes texts, not Records. Pass data_collator=Collator().")
    if isinstance(trainer.train_dataset, dict):
        raise SpecError("Sampler cannot train on a dict of datasets. Pass Records(plait.mix({name: data, ...})).")
    routes = getattr(trainer.data_collator, "router_mapping", None) or {}
    _check_arguments(trainer.args, routes)
    _check_model(trainer.model, rows, routes)
    if isinstance(trainer.loss, dict):
        _check_losses(trainer.loss, rows)


def _check_arguments(args: Any, routes: Mapping[str, Any]) -> None:
    def refuse(name: str, cure: str) -> None:
        raise SpecError(f"The training argument {name} would have no effect on prepared data. {cure}.")

    if args.prompts:
        refuse("prompts", "Put each prompt into the spec's template, as in query_template='query: {query}'")
    if getattr(args, "max_length", None):  # only a multi-vector model's arguments have it
        refuse("max_length", "Give the spec those limits")
    bound = getattr(args.batch_sampler, "keywords", {})  # those of a functools.partial
    if overridden := [name for name in ("batch_size", "drop_last", "seed") if name in bound]:
        raise SpecError(
            f"The trainer's arguments would override {show(overridden)} of the Sampler. Set them there. "
            "For a mix, pass the Sampler batch_sizes=."
        )
    if args.router_mapping and args.router_mapping != routes:
        raise SpecError(
            "The trainer gives router_mapping only to a collator of its own, so no column would take its route. "
            f"Pass Collator(router_mapping={show(args.router_mapping)})."
        )


def _check_losses(losses: Mapping[str, Any], rows: RowSource) -> None:
    names = list(rows.named_datasets)
    if "" in names:
        raise SpecError("Losses go by a dataset's name. Give it one, as in Records(plait.mix({name: data})).")
    if not rows.separate and len(names) > 1:
        raise SpecError("Losses need batches of one dataset each. Pass separate=True to the mix.")
    if missing := [name for name in names if name not in losses]:
        raise SpecError(f"Losses lacks {show(missing)}. Give one for each dataset of the mix.")


def check_group_sizes(records: RecordSet, dataset: str | None) -> None:
    """Refuse groups that differ in size: each member is a column, so all records of a batch must have as many."""
    stored = records.locate(records.usable)
    for group in records.compiled.groups:
        sizes = group.candidates.sizes(records.arrays, stored)
        is_short = sizes < sizes.max()
        if not is_short.any():
            continue
        takes = range(len(group.takes))
        if all(group.candidates.available(records.arrays, stored[is_short], take).all() for take in takes):
            cure = 'Pass short="repeat" to the recipe or the Take, or lower the group size'
        else:
            cure = 'Some have nothing for short="repeat" to repeat, so select() those into a dataset of their own'
        where = "" if dataset is None else f" of {show(dataset)}"
        raise SpecError(
            f"sentence-transformers needs groups of one size, but {group.name!r}{where} has fewer than "
            f"{sizes.max()} members in {int(is_short.sum()):,} of {len(sizes):,} records. {cure}."
        )


def _check_model(model: Any, rows: RowSource, routes: Mapping[str, Any]) -> None:
    """Refuse a model whose `encode` would give a text other tokens than those that it is trained on."""
    if any(getattr(module, "query_expansion", None) for module in model.modules()):
        raise SpecError(
            "The model expands its queries with mask tokens as it tokenizes them, which prepared data would skip. "
            "Train it on texts, with the library's own collator."
        )
    inputs = list(_model_inputs(model, rows, routes))
    for each in inputs:
        if problem := _difference_from_encode(model, each):
            raise SpecError(f"Training on {each.name!r} would differ from encode: {problem}.")
    _give_prompts(model, inputs)


def _model_inputs(model: Any, rows: RowSource, routes: Mapping[str, Any]) -> Iterator[_ModelInput]:
    is_multi_vector = HAS_MULTI_VECTOR and isinstance(model, sentence_transformers.MultiVectorEncoder)
    for dataset, records in rows.named_datasets.items():
        streams = records.compiled.all_streams
        footprints = records.footprints(slice(None), epoch=None, seed=0)
        query = next(iter(streams)) if is_multi_vector else "query"  # multi-vector losses take the first column
        for name, node in streams.items():
            task = route = route_of(routes, dataset, "" if node.where.main else name)
            if not route and query in streams:
                task = "query" if name == query else "document"
            yield _ModelInput(name, node, int(footprints[node.path].longest.max(initial=0)), route, task)


def _difference_from_encode(model: Any, given: _ModelInput) -> str | None:
    """Say what `encode` would do to the stream's texts that the spec does not, and the cure."""
    node, reader = given.node, _tokenizing_module(model, given)
    tokenizer = getattr(reader, "tokenizer", None)
    is_fast = hasattr(tokenizer, "backend_tokenizer")
    if node.tokenizer and is_fast and (how := tokenizer_difference(node.tokenizer, tokenizer)):
        return f"the model has another tokenizer, and {how}. Prepare the data with the model's"
    limit = getattr(reader, f"{given.task}_length", None) or getattr(reader, "max_seq_length", None)
    if limit and given.longest > limit:
        return f"the model cuts texts to {limit} tokens, and some have {given.longest}. Give both one max_length"
    if getattr(reader, "processing_kwargs", None):
        return "processing_kwargs have no effect on prepared data. Give the spec those options, and set them afterwards"
    has_prompt_column = "prompt" in node.reads and not node.prompt
    if has_prompt_column and any(getattr(module, "include_prompt", True) is False for module in model.modules()):
        return "the model pools without its prompt, but one from a column is pooled. Write it into the template"
    if is_text(node) and not (node.prompt or has_prompt_column) and (prompt := _models_prompt(model, given.task)):
        return f"the model opens it with the prompt {show(prompt)}. Open the template with that, or clear model.prompts"
    return None


def _tokenizing_module(model: Any, given: _ModelInput) -> Any:
    router = next((module for module in model.modules() if isinstance(module, Router)), None)
    if router is not None and given.route is None:
        raise SpecError(
            f"The model has a Router, and {given.name!r} has no route. Give each field one, as in "
            "Collator(router_mapping={'query': 'query', 'passages': 'document'})."
        )
    if router is not model[0]:
        return model[0]
    return router.sub_modules[given.route][0] if given.route in router.sub_modules else None


def _models_prompt(model: Any, task: str | None) -> str:
    names = (*_PROMPT_NAMES.get(task or "", ()), model.default_prompt_name)
    return next((str(model.prompts[name]) for name in names if model.prompts.get(name)), "")


def _give_prompts(model: Any, inputs: list[_ModelInput]) -> None:
    """Give the model the templates' prompts, so that `encode_query` and `encode_document` match training."""
    openings = defaultdict(set)
    for each in inputs:
        if each.task in _PROMPT_NAMES and is_text(each.node):
            openings[each.task].add(each.node.renderer.opening)
    for task, (opening, *others) in openings.items():
        if others or not opening:  # where datasets differ, the user chooses among their prompts
            continue
        if (prompt := _models_prompt(model, task)) and prompt != opening:
            raise SpecError(
                f"The template opens a {task} with {show(opening)}, and the model with {show(prompt)}. "
                f"Give both one prompt: the model's is model.prompts[{task!r}]."
            )
        model.prompts[task] = opening
