"""Whether the model's own `encode` would give a text the tokens that it was trained on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sentence_transformers
from sentence_transformers.base.modules import Router

from plait._core.errors import SpecError, show
from plait._data.dataset.record_set import RowSource
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.fields.streams.text import is_text
from plait.integrations._tokenizers import difference
from plait.integrations.sentence_transformers._collator import route_of

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}  # as `encode_document` has them


class _Input(NamedTuple):
    """A stream of a dataset. Its `task` is "query" or "document" where the spec or a route tells them apart."""

    name: str
    node: StreamNode
    longest: int
    route: str | None
    task: str | None


def check_model(model: Any, data: RowSource, routes: Mapping[str, Any]) -> None:
    """Refuse what the model does to a text and the spec does not. A model that lacks the spec's prompts gets them."""
    if any(getattr(module, "query_expansion", None) for module in model.modules()):
        raise SpecError(
            "The model expands its queries with mask tokens as it tokenizes them, which prepared data would skip. "
            "Train it on texts, with the library's own collator."
        )
    inputs = list(_inputs(model, data, routes))
    for each in inputs:
        if problem := next(_differences(model, each), None):
            raise SpecError(f"Training on {each.name!r} would differ from encode: {problem}.")
    _share_prompts(model, inputs)


def _inputs(model: Any, data: RowSource, routes: Mapping[str, Any]) -> Iterator[_Input]:
    is_multi_vector = isinstance(model, getattr(sentence_transformers, "MultiVectorEncoder", ()))
    named = data.named_datasets.items()
    for dataset, records in named:
        streams = records.compiled.all_streams
        footprints = records.footprints(slice(None), epoch=None, seed=0)
        query = next(iter(streams)) if is_multi_vector else "query"  # its losses take the first column for that
        for name, node in streams.items():
            route = route_of(routes, dataset, "" if node.where.main else name)
            task = route or (None if query not in streams else "query" if name == query else "document")
            yield _Input(name, node, int(footprints[node.path].longest.max(initial=0)), route, task)


def _differences(model: Any, given: _Input) -> Iterator[str]:
    node, reader = given.node, _reader(model, given)
    tokenizer = getattr(reader, "tokenizer", None)
    if node.tokenizer and hasattr(tokenizer, "backend_tokenizer") and (how := difference(node.tokenizer, tokenizer)):
        yield f"the model has another tokenizer, and {how}. Prepare the data with the model's"
    limit = getattr(reader, f"{given.task}_length", None) or getattr(reader, "max_seq_length", None)
    if limit and given.longest > limit:
        yield f"the model cuts texts to {limit} tokens, and some have {given.longest}. Give both one max_length"
    if getattr(reader, "processing_kwargs", None):
        yield "processing_kwargs have no effect on prepared data. Give the spec those options, and set them afterwards"
    has_own_prompts = "prompt" in node.reads and not node.prompt
    if has_own_prompts and any(getattr(module, "include_prompt", True) is False for module in model.modules()):
        yield "the model pools without its prompt, but one from a column is pooled. Write it into the template"
    if is_text(node) and not (node.prompt or has_own_prompts) and (prompt := _prompt(model, given.task)):
        yield f"the model opens it with the prompt {show(prompt)}. Open the template with that, or clear model.prompts"


def _reader(model: Any, given: _Input) -> Any:
    """The module that would tokenize the stream."""
    router = next((module for module in model.modules() if isinstance(module, Router)), None)
    if router is not None and given.route is None:
        raise SpecError(
            f"The model has a Router, and {given.name!r} has no route. Give each field one, as in "
            "Collator(router_mapping={'query': 'query', 'passages': 'document'})."
        )
    if router is not model[0]:
        return model[0]
    return router.sub_modules[given.route][0] if given.route in router.sub_modules else None


def _prompt(model: Any, task: str | None) -> str:
    names = (*_PROMPT_NAMES.get(task or "", ()), model.default_prompt_name)
    return next((str(model.prompts[name]) for name in names if model.prompts.get(name)), "")


def _share_prompts(model: Any, inputs: list[_Input]) -> None:
    """So `encode_query` and `encode_document` repeat training. Where datasets differ, the user chooses among them."""
    openings = defaultdict(set)
    for each in inputs:
        if each.task in _PROMPT_NAMES and is_text(each.node):
            openings[each.task].add(each.node.renderer.opening)
    for task, (opening, *others) in openings.items():
        if others or not opening:
            continue
        if (prompt := _prompt(model, task)) and prompt != opening:
            raise SpecError(
                f"The template opens a {task} with {show(opening)}, and the model with {show(prompt)}. "
                f"Give both one prompt: the model's is model.prompts[{task!r}]."
            )
        model.prompts[task] = opening
