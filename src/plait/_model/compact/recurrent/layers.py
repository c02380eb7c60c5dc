"""Running a recurrent layer on the flat row, segment by segment."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from plait._model.anatomy import is_within, parameters_of
from plait._model.buckets.joining import join_results
from plait._model.compact.calls import CACHES
from plait._model.compact.gathering import Selector, selected
from plait._model.compact.recurrent.segments import SegmentPlan
from plait._model.compact.recurrent.states import State, States
from plait._model.forwards import Forward, plain_forward


class RowMask:
    """Stands in for the padding mask, to bring the plan to each recurrent layer.

    No other argument reaches all of them, and a checkpoint's second pass too. It answers what transformers asks of a
    mask on its way there, and says that it is not all ones, or it would be dropped.
    """

    ndim = 2

    def __init__(self, plan: SegmentPlan) -> None:
        self.plan, self.shape = plan, (1, len(plan.slots))

    def __eq__(self, _other: object) -> Any:
        return torch.tensor(False)

    def _itself(self, *_: Any, **__: Any) -> RowMask:
        return self

    __getitem__ = to = contiguous = _itself


class RecurrentCall:
    """A call of a layer on the flat row. `by_token` are its arguments that have an entry for each token."""

    def __init__(
        self, module: Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        arguments = dict(zip(parameters_of(module), args, strict=False)) | kwargs
        shape = next(value.shape for value in arguments.values() if isinstance(value, RowMask))
        self.by_token = {
            name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.shape[:2] == shape
        }
        self._others = {name: None if isinstance(value, RowMask) else value for name, value in arguments.items()}
        self._forward, self._cache_parameter = forward, _cache_parameter(module)

    def call(self, by_token: Mapping[str, Tensor], cache: States | None) -> Any:
        return self._forward(**{**self._others, **by_token, self._cache_parameter: cache})

    def run(self, plan: SegmentPlan) -> Any:
        """The layer's result for the flat row."""
        selectors = {name: Selector(values.squeeze(0)) for name, values in self.by_token.items()}
        states: list[State] = []
        results = []
        for tokens, parents, parent_of, have_children in plan.calls:
            # Without a cache a layer may take its fused kernel.
            cache = States([states[parent] for parent in parents], parent_of) if parents or have_children else None
            results.append(self.call({name: selector.take(tokens) for name, selector in selectors.items()}, cache))
            if cache is not None and have_children:
                states += cache.last_states()

        def joined(pieces: Sequence[Tensor], _name: str) -> Any:
            if any(piece.shape[:2] != each.tokens.shape for piece, each in zip(pieces, plan.calls, strict=True)):
                return None  # such as a last state, which some layers return in the place of attention weights
            return selected(torch.cat([piece.flatten(0, 1) for piece in pieces]), plan.slots)[None]

        return join_results(results, joined)


class RecurrentForward(Forward):
    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (mask := row_mask_in(args, kwargs)) is None:
            return plain_forward(module)(*args, **kwargs)
        return self._run(module, args, kwargs, mask)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mask: RowMask) -> Any:
        return RecurrentCall(module, plain_forward(module), args, kwargs).run(mask.plan)


def row_mask_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> RowMask | None:
    masks = [value for value in (*args, *kwargs.values()) if isinstance(value, RowMask)]
    return masks[0] if masks else None


def stateful_modules(stack: Module) -> list[Module]:
    """The innermost modules that take a cache and a mask. Those that are handed the padding mask are recurrent."""
    found = {
        name: module
        for name, module in stack.named_modules()
        if name and _cache_parameter(module) and any(each.endswith("mask") for each in parameters_of(module))
    }
    return [module for name, module in found.items() if not any(is_within(other, name) for other in found)]


def _cache_parameter(module: Module) -> str:
    return next((name for name in CACHES if name in parameters_of(module)), "")
