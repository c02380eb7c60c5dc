"""Running a recurrent layer on the flat row, segment by segment."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from plait._model.anatomy import is_within, parameters_of
from plait._model.buckets import join_results
from plait._model.compact.calls import CACHES
from plait._model.compact.recurrent.segments import Segmentation
from plait._model.compact.recurrent.states import SegmentState, StateCache
from plait._model.compact.selecting import Selector, selected
from plait._model.forwards import Forward, plain_forward


class SegmentMask:
    """Stands in for the padding mask, to bring the segmentation to each recurrent layer.

    No other argument reaches all such layers, also in a checkpoint's second pass. It answers what transformers asks of
    a mask on its way there, and denies being all ones, or it would be dropped.
    """

    ndim = 2

    def __init__(self, segmentation: Segmentation) -> None:
        self.segmentation = segmentation
        self.shape = (1, len(segmentation.result_index))

    def __eq__(self, _other: object) -> Any:
        return torch.tensor(False)

    def _itself(self, *_: Any, **__: Any) -> SegmentMask:
        return self

    __getitem__ = to = contiguous = _itself


class RecurrentCall:
    """A call of a layer on the flat row. `by_token` are its arguments that have an entry for each token."""

    def __init__(
        self, module: Module, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        arguments = dict(zip(parameters_of(module), args, strict=False)) | kwargs
        shape = next(value.shape for value in arguments.values() if isinstance(value, SegmentMask))
        self.by_token = {
            name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.shape[:2] == shape
        }
        self._others = {name: None if isinstance(value, SegmentMask) else value for name, value in arguments.items()}
        self._forward = forward
        self._cache_parameter = _cache_parameter(module)

    def call(self, by_token: Mapping[str, Tensor], cache: StateCache | None) -> Any:
        """Call the layer on other tokens, with this cache and without a mask."""
        return self._forward(**{**self._others, **by_token, self._cache_parameter: cache})

    def run(self, segmentation: Segmentation) -> Any:
        """Return the layer's result for the flat row."""
        selectors = {name: Selector(values.squeeze(0)) for name, values in self.by_token.items()}
        states: list[SegmentState] = []
        results = []
        for tokens, parents, parent_of, have_children in segmentation.calls:
            cache = None  # without a cache a layer may take its fused kernel
            if parents or have_children:
                cache = StateCache([states[parent] for parent in parents], parent_of)
            results.append(self.call({name: selector.take(tokens) for name, selector in selectors.items()}, cache))
            if cache is not None and have_children:
                states += cache.last_states()

        def joined(pieces: Sequence[Tensor], _name: str) -> Any:
            if [piece.shape[:2] for piece in pieces] != [each.tokens.shape for each in segmentation.calls]:
                return None  # such as a last state, which some layers return instead of attention weights
            return selected(torch.cat([piece.flatten(0, 1) for piece in pieces]), segmentation.result_index)[None]

        return join_results(results, joined)


class RecurrentForward(Forward):
    """Runs a recurrent layer by segments in a flat call, and as it is in any other call."""

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (mask := segment_mask_in(args, kwargs)) is None:
            return plain_forward(module)(*args, **kwargs)
        return self._run(module, args, kwargs, mask)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mask: SegmentMask) -> Any:
        return RecurrentCall(module, plain_forward(module), args, kwargs).run(mask.segmentation)


def segment_mask_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> SegmentMask | None:
    masks = [value for value in (*args, *kwargs.values()) if isinstance(value, SegmentMask)]
    return masks[0] if masks else None


def stateful_modules(backbone: Module) -> list[Module]:
    """Return the innermost modules that take a cache and a mask. Those that get the padding mask are recurrent."""
    found = {
        name: module
        for name, module in backbone.named_modules()
        if name and _cache_parameter(module) and any(each.endswith("mask") for each in parameters_of(module))
    }
    return [module for name, module in found.items() if not any(is_within(other, name) for other in found)]


def _cache_parameter(module: Module) -> str:
    return next((name for name in CACHES if name in parameters_of(module)), "")
