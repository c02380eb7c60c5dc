"""Finding out by trial whether a backbone can run flat, and how."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import Module

from plait._model.compact.attention.kernels import AttentionCall, Kernel, kernels_for
from plait._model.compact.calls import TOKEN_TYPES, Call, LooksAhead, Unsupported, errors_as_unsupported
from plait._model.compact.flat import FlatRoute, run_flat
from plait._model.compact.positions import NUMBERINGS, Numbering, default_positions
from plait._model.compact.recurrent.layers import RecurrentCall, RecurrentForward, segment_mask_in, stateful_modules
from plait._model.compact.recurrent.states import StateCache
from plait._model.compact.trial import LEFT_PADDED, MASKED_WITHIN, UNPADDED, RouteTrial, Runner
from plait._model.forwards import installed, intercepting
from plait._model.ranks import gathers_weights
from plait._model.trials import differences, top_level_tensors

_HALVES = slice(6), slice(6, 12)  # of the trial's first row


def find_flat_route(trial: RouteTrial) -> FlatRoute:
    """Return the flat route that is exact for the backbone, or raise `Unsupported`."""
    if trial.is_decoder:
        raise Unsupported("it attends to an encoder")
    if not hasattr(getattr(transformers, "AttentionInterface", None), "get_interface"):
        raise Unsupported("this version of transformers has no interface for attention")
    numbering = _find_numbering(trial) if "position_ids" in trial.backbone.parameters else None
    route = FlatRoute(_NoAttention, causal=True, numbering=numbering)
    if numbering is None:
        return _with_recurrent_layers(trial, route, Unsupported("it takes no position_ids"))
    try:
        with errors_as_unsupported():
            route = _causal_or_not(_require_no_leak, trial, route)
    except Unsupported as reason:
        return _with_recurrent_layers(trial, route, reason)
    return _with_kernel(trial, route)


class _NoAttention(Kernel):
    """Lets no token see another, to show what mixes tokens outside attention."""

    def attend(self, layer: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        own = (query.mean((1, 2), keepdim=True) + key.mean((1, 2), keepdim=True)).to(value.dtype)
        return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1) + own


def _runner(trial: RouteTrial, route: FlatRoute, *, share: bool = True) -> Runner:
    return lambda call: run_flat(trial.backbone, call, route, share=share, always_splits=True)[0]


def _find_numbering(trial: RouteTrial) -> Numbering:
    """Return how the model numbers its tokens. With the right positions the plain call repeats itself exactly."""
    call = trial.call(MASKED_WITHIN)
    expected = trial.last_states(trial.backbone.run_plain, call)

    def run_numbered(numbering: Numbering, call: Call) -> Any:
        positions = default_positions(call, numbering, trial.pad_id)
        if positions.max() >= (getattr(trial.backbone.config, "max_position_embeddings", None) or torch.inf):
            raise Unsupported("the positions are too large")
        return trial.backbone.run_plain(call.with_inputs(position_ids=positions))

    def error_of(numbering: Numbering) -> float:
        with suppress(Unsupported):
            return differences(trial.last_states(partial(run_numbered, numbering), call), expected)["states"]
        return torch.inf

    return min(NUMBERINGS, key=error_of)


def _causal_or_not(require: Callable[[RouteTrial, FlatRoute], None], trial: RouteTrial, route: FlatRoute) -> FlatRoute:
    """Return the route if it passes `require`. If the attention looks ahead, try it again as a bidirectional route."""
    try:
        require(trial, route)
    except LooksAhead:
        if route.is_recurrent:
            raise
        route = replace(route, causal=False)
        require(trial, route)
    return route


def _require_exact(trial: RouteTrial, route: FlatRoute) -> None:
    trial.require_exact(_runner(trial, route))


def _require_no_leak(trial: RouteTrial, route: FlatRoute) -> None:
    """Poison one row with NaN, which reaches another even through weights that are still zero, in any precision."""
    is_poisoned = (trial.main.tokens == trial.ids[0]).any(1)

    def poison(_module: Module, forward: Callable[..., Tensor], ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        states = forward(ids, *args, **kwargs)
        return states.masked_fill((ids == trial.ids[0])[..., None].to(states.device), torch.nan)

    with intercepting([trial.backbone.module.get_input_embeddings()], poison):
        states = trial.run(_runner(trial, route, share=False), trial.main)[0]
    if states.isnan().flatten(1).any(1).tolist() != is_poisoned.tolist():
        raise Unsupported("it mixes tokens outside attention")


def _with_kernel(trial: RouteTrial, route: FlatRoute) -> FlatRoute:
    """Return the route with the first attention kernel that is exact."""
    reasons = []
    for kernel in kernels_for(trial.backbone.config):
        try:
            with errors_as_unsupported():
                found = _causal_or_not(_require_exact, trial, replace(route, kernel=kernel))
                trial.require_exact(_runner(trial, found), trial.call(UNPADDED))
            return _with_limits(trial, found)
        except Unsupported as reason:
            reasons.append(reason)
    raise reasons[0]


def _with_limits(trial: RouteTrial, route: FlatRoute) -> FlatRoute:
    """Note the kinds of call on which the route is not exact. Those will go through unchanged."""

    def is_exact(call: Call) -> bool:
        with suppress(Unsupported), errors_as_unsupported():
            trial.require_exact(_runner(trial, route), call)
            return True
        return False

    types = torch.zeros_like(trial.main.tokens)
    if not trial.backbone.is_multimodal and getattr(trial.backbone.config, "type_vocab_size", 2) > 1:
        types[:, :5] = 1
    typed = {name: types for name in TOKEN_TYPES if name in trial.backbone.parameters}
    return replace(
        route,
        takes_left_padding=is_exact(trial.call(LEFT_PADDED)),
        # A recurrent layer's state fades over a masked token.
        takes_masked_within=not route.is_recurrent and is_exact(trial.call(MASKED_WITHIN)),
        takes_token_types=not typed or is_exact(trial.main.with_inputs(**typed)),
    )


def _with_recurrent_layers(trial: RouteTrial, route: FlatRoute, reason_if_none: Unsupported) -> FlatRoute:
    """Try the route with its recurrent layers run by segments. If that is exact, give them a `RecurrentForward`."""
    layers: list[Module] = []
    carries_state: dict[type, bool] = {}

    def run_layer(module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (mask := segment_mask_in(args, kwargs)) is None:
            return forward(*args, **kwargs)
        layers.append(module)
        if gathers_weights(module):
            raise Unsupported("its recurrent layers would put the ranks out of step")
        layer = RecurrentCall(module, forward, args, kwargs)
        if type(module) not in carries_state:  # here, because a sharded layer has its weights only while it runs
            carries_state[type(module)] = _carries_state(layer)
        return layer.run(mask.segmentation)

    with intercepting(stateful_modules(trial.backbone.text_model), run_layer):
        try:
            with errors_as_unsupported():
                route = _causal_or_not(_require_no_leak, trial, replace(route, is_recurrent=True))
        except Unsupported:
            if layers:
                raise
        if not layers:
            raise reason_if_none
        route = _with_kernel(trial, replace(route, carries_states=all(carries_state.values())))
    for module in layers:
        if not installed(module):
            RecurrentForward(module).install(module)
    return route


def _carries_state(layer: RecurrentCall) -> bool:
    """Tell whether gradients pass from a segment through each tensor of its parent's state to the parent's tokens.

    A layer may ignore the state that it is handed, or give it no gradient. Rounding could hide that in the outputs.
    """
    with suppress(Unsupported), errors_as_unsupported(), torch.inference_mode(False), torch.enable_grad():
        parent, child = ({name: each[:, half].clone() for name, each in layer.by_token.items()} for half in _HALVES)
        tokens = next(iter(parent.values())).requires_grad_()
        parent_of = torch.zeros(1, dtype=torch.int64, device=tokens.device)
        cache = StateCache([], parent_of)
        layer.call(parent, cache)
        [state] = cache.last_states()
        handed = {key: values.detach().requires_grad_() for key, values in state.items()}
        outputs = top_level_tensors(layer.call(child, StateCache([handed], parent_of)))
        result = torch.cat([each.flatten() for each in outputs])
        links = [(result, values) for values in handed.values()] + [(values, tokens) for values in state.values()]
        return all(torch.autograd.grad(end.float().norm(), start, retain_graph=True)[0].any() for end, start in links)
    return False
