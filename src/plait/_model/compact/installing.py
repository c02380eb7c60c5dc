"""Giving a model's stacks and heads their new `forward`."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from plait._core.errors import Error
from plait._model.anatomy import fusions_of, is_within, stacks_of, transformers_models
from plait._model.compact.counts import Alarm
from plait._model.compact.forwards import ExpanderForward, FusionForward, HeadForward, StackForward
from plait._model.forwards import Forward, installed


def install(model: Any, share: bool | None) -> None:
    """Changes nothing unless every stack has a route."""
    stacks = stacks_of(model) if isinstance(model, Module) else {}
    if not stacks:
        raise Error(f"compact needs a transformers model that reads tokens, and {type(model).__name__} holds none.")
    heads = {
        name: head
        for name, head in transformers_models(model).items()
        if any(is_within(stack, name) for stack in stacks)
    }
    forwards: dict[Module, Forward] = {}
    for name, head in heads.items():
        forwards[head] = HeadForward(head, [each[len(name) :].lstrip(".") for each in stacks if is_within(each, name)])
    for fusion in fusions_of(model).values():
        forwards[fusion] = FusionForward(fusion)
    for module in model.modules():
        if "query_expansion" in dir(module):
            forwards[module] = ExpanderForward(module)
    alarm = Alarm()
    for name, stack in stacks.items():
        if not installed(stack):
            in_pair = any(head.config.is_encoder_decoder for outer, head in heads.items() if is_within(name, outer))
            forwards[stack] = StackForward(stack, alarm, in_pair=in_pair)
    for module, forward in forwards.items():
        if not installed(module):
            forward.install(module)
    for compacted in compacted_stacks(model).values():
        compacted.server.share = share


def compacted_stacks(model: Any) -> dict[str, StackForward]:
    stacks = stacks_of(model) if isinstance(model, Module) else {}
    return {
        type(stack).__name__ + (f" at {name}" if name else ""): installed(stack)
        for name, stack in stacks.items()
        if installed(stack)
    }
