"""Whether a backbone can run flat, and how."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module

from plait._model import trials
from plait._model.anatomy import gathers_within
from plait._model.compact.attention.kernels import Kernel, Layer, kernels_for
from plait._model.compact.calls import TYPES, Call, LooksAhead, Unserved, as_unserved
from plait._model.compact.flat import Flat, run_flat
from plait._model.compact.positions import COUNTINGS, Counting, default_positions
from plait._model.compact.recurrent.layers import RecurrentCall, RecurrentForward, row_mask_in, stateful_modules
from plait._model.compact.recurrent.states import States
from plait._model.compact.trial import LEFT_PADDED, UNPADDED, WITH_HOLES, Trial, with_inputs
from plait._model.forwards import installed, replaced_forward
from plait._model.reference import difference

_HALVES = slice(6), slice(6, 12)  # of the trial's first row


def prove_flat(trial: Trial) -> Flat:
    if trial.is_decoder:
        raise Unserved("it attends to an encoder")
    if not hasattr(getattr(transformers, "AttentionInterface", None), "get_interface"):
        raise Unserved("this version of transformers has no interface for attention")
    counting = _counting(trial) if "position_ids" in trial.takes else None
    route = Flat(_Alone, causal=True, counting=counting)
    try:
        with as_unserved("it"):
            if counting is None:
                raise Unserved("it takes no position_ids")
            route = _without_leaks(trial, route)
    except Unserved as reason:
        return _with_recurrent_layers(trial, route, reason)
    return _with_kernel(trial, route)


class _Alone(Kernel):
    """Lets no token see another, to show what mixes them outside attention."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own = (query.mean((1, 2), keepdim=True) + key.mean((1, 2), keepdim=True)).to(value.dtype)
        return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1) + own


def _run(trial: Trial, route: Flat, call: Call, *, share: bool = True) -> Any:
    return run_flat(trial.backbone, call, route, share=share, cuts_all=True)[0]


def _either_way(route: Flat, require: Callable[[Flat], None]) -> Flat:
    """The route as it is, or for a model whose attention looks ahead."""
    try:
        require(route)
    except LooksAhead:
        if route.is_recurrent:
            raise
        require(route := replace(route, causal=False))
    return route


def _without_leaks(trial: Trial, route: Flat) -> Flat:
    """NaN shows a path from one row to another even where its weights are still zero, or rounding would hide it."""
    is_poisoned = (trial.main.tokens == trial.ids[0]).any(1)

    def poison(forward: Callable[..., Tensor], ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        states = forward(ids, *args, **kwargs)
        return states.masked_fill((ids == trial.ids[0])[..., None].to(states.device), torch.nan)

    def require(route: Flat) -> None:
        with replaced_forward(trial.backbone.module.get_input_embeddings(), poison):
            states = trial.run(partial(_run, trial, route, share=False), trial.main)[0]
        if states.isnan().flatten(1).any(1).tolist() != is_poisoned.tolist():
            raise Unserved("it mixes tokens outside attention")

    return _either_way(route, require)


def _with_kernel(trial: Trial, route: Flat) -> Flat:
    reasons = []
    for kernel in kernels_for(trial.backbone.config):
        try:
            with as_unserved("it"):
                found = _either_way(replace(route, kernel=kernel), lambda each: trial.require_exact(_of(trial, each)))
                trial.require_exact(_of(trial, found), trial.call(UNPADDED))
            return _with_abilities(trial, found)
        except Unserved as reason:
            reasons.append(reason)
    raise reasons[0]


def _of(trial: Trial, route: Flat) -> Callable[[Call], Any]:
    return partial(_run, trial, route)


def _with_abilities(trial: Trial, route: Flat) -> Flat:
    """Calls of a kind on which the route is not exact will go through unchanged."""

    def is_exact(call: Call) -> bool:
        with suppress(Unserved), as_unserved("it"):
            trial.require_exact(_of(trial, route), call)
            return True
        return False

    types = torch.zeros_like(trial.main.tokens)
    if not trial.backbone.is_fusion and getattr(trial.backbone.config, "type_vocab_size", 2) > 1:
        types[:, :5] = 1
    typed = {name: types for name in TYPES if name in trial.takes}
    return replace(
        route,
        takes_left_padding=is_exact(trial.call(LEFT_PADDED)),
        takes_holes=not route.is_recurrent and is_exact(trial.call(WITH_HOLES)),  # a state fades over a hole
        takes_types=not typed or is_exact(with_inputs(trial.main, **typed)),
    )


def _counting(trial: Trial) -> Counting:
    """With the right positions the plain call repeats itself to the last bit, so no tolerance is needed."""
    call = trial.call(WITH_HOLES)
    expected = next(iter(trial.outputs(trial.backbone.plain, call).values()))

    def miscount(counting: Counting) -> float:
        def numbered(call: Call) -> Any:
            positions = default_positions(call, counting, trial.pad_id)
            if positions.max() >= (getattr(trial.backbone.config, "max_position_embeddings", None) or torch.inf):
                raise Unserved("the positions are too large")
            return trial.backbone.plain(with_inputs(call, position_ids=positions))

        with suppress(Unserved):
            return difference(next(iter(trial.outputs(numbered, call).values())), expected)
        return torch.inf

    return min(COUNTINGS, key=miscount)


def _with_recurrent_layers(trial: Trial, route: Flat, why_not_without: Unserved) -> Flat:
    """If that works, the layers keep their stand-ins."""
    layers: list[Module] = []
    carries: dict[type, bool] = {}

    def stand_in(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (mask := row_mask_in(args, kwargs)) is None:
            return forward(*args, **kwargs)
        layers.append(module)
        if gathers_within(module):
            raise Unserved("its recurrent layers would put the ranks out of step")
        layer = RecurrentCall(module, forward, args, kwargs)
        if type(module) not in carries:  # here, because a sharded layer has its weights only while it runs
            carries[type(module)] = _carries_state(layer)
        return layer.run(mask.plan)

    with ExitStack() as stand_ins:
        for module in stateful_modules(trial.backbone.stack):
            stand_ins.enter_context(replaced_forward(module, partial(stand_in, module)))
        try:
            with as_unserved("it"):
                route = _without_leaks(trial, replace(route, is_recurrent=True))
        except Unserved:
            if layers:
                raise
        if not layers:
            raise why_not_without
        route = _with_kernel(trial, replace(route, carries_states=all(carries.values())))
    for module in layers:
        if not installed(module):
            RecurrentForward(module).install(module)
    return route


def _carries_state(layer: RecurrentCall) -> bool:
    """Whether gradients pass from a segment through each part of its parent's state to the parent's tokens.

    A layer may ignore the state that it is handed, or give it no gradient. Rounding could hide that in the outputs.
    """
    with suppress(Unserved), as_unserved("it"), torch.inference_mode(False), torch.enable_grad():
        first, second = ({name: each[:, span].clone() for name, each in layer.by_token.items()} for span in _HALVES)
        tokens = next(iter(first.values())).requires_grad_()
        only = torch.zeros(1, dtype=torch.int64, device=tokens.device)
        layer.call(first, cache := States([], only))
        [state] = cache.last_states()
        handed = {key: part.detach().requires_grad_() for key, part in state.items()}
        result = torch.cat([each.flatten() for each in trials.tensors_in(layer.call(second, States([handed], only)))])
        steps = [(result, part) for part in handed.values()] + [(part, tokens) for part in state.values()]
        gradients = (torch.autograd.grad(end.float().norm(), start, retain_graph=True)[0] for end, start in steps)
        return all(gradient.any() for gradient in gradients)
    return False
