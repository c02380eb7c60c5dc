"""Calling a user's function on one chunk of the labels' logits, and checking what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import Error
from plait.ops._streams import widened


class LabelFunction:
    """The `fn` of `at_labels`, with all the labels [n] and values [n, ...]. It is a `Reduce` for `reduce_logits`."""

    def __init__(self, fn: Callable[..., Any], labels: Tensor, values: Mapping[str, Tensor]) -> None:
        self._fn = fn
        self._labels = labels
        self._values = values
        self._returned_type: Any = None
        self._shapes: list[list[int]] | None = None  # of the first chunk's results, after their rows
        self._first_results: dict[int, list[Tensor]] = {}  # of each chunk, by its start

    def __call__(self, logits: Tensor, chunk: slice) -> tuple[Tensor, ...]:
        def own(values: Tensor) -> Tensor:  # a copy, since `fn` may change it in place and then be called again
            return values[chunk].to(logits.device, copy=True)

        values = {name: own(each) for name, each in self._values.items()}
        call = self._call if len(logits) else self._call_on_nothing
        # A result may be a view of the logits, and would keep them all in memory.
        results = tuple(each.clone() for each in call(widened(logits), own(self._labels), values))
        self._require_same_as_before(results, chunk)
        return results

    def as_returned(self, results: Sequence[Tensor]) -> Any:
        """Return the results as `fn` returns its own: one tensor, or a tuple, which keeps any names."""
        if issubclass(self._returned_type, Tensor):
            return results[0]
        return getattr(self._returned_type, "_make", self._returned_type)(results)

    def _call(self, logits: Tensor, labels: Tensor, values: Mapping[str, Tensor]) -> list[Tensor]:
        returned = self._fn(logits, labels, **values)
        results = list(returned) if isinstance(returned, tuple) and returned else [returned]
        for result in results:
            _require_rows(result, len(logits))
        shapes = [list(result.shape[1:]) for result in results]
        if self._shapes not in (None, shapes):
            raise Error(
                f"fn returned rows of shapes {self._shapes} for some labels, and {shapes} for others. They must not "
                "depend on the number of labels, as they do when [n] is broadcast against [n, 1]."
            )
        self._shapes = shapes
        self._returned_type = type(returned)
        return results

    def _call_on_nothing(self, logits: Tensor, labels: Tensor, values: Mapping[str, Tensor]) -> list[Tensor]:
        """Call `fn` on no labels, or else on a made-up one: torch's `Categorical`, for one, takes no empty batch."""
        try:
            return self._call(logits, labels, values)
        except (RuntimeError, ValueError, IndexError):
            made_up = {name: _with_row_of_zeros(each) for name, each in values.items()}
            return [each[:0] for each in self._call(_with_row_of_zeros(logits), _with_row_of_zeros(labels), made_up)]

    def _require_same_as_before(self, results: Sequence[Tensor], chunk: slice) -> None:
        """Refuse a second call that gives other results, since the gradient would be that of those."""
        differentiable = [each.detach() for each in results if each.requires_grad]
        first = self._first_results.setdefault(chunk.start, differentiable)
        if first is differentiable:
            return
        for now, before in zip(differentiable, first, strict=False):
            if not torch.allclose(now, before, rtol=1e-2, atol=1e-3, equal_nan=True):
                raise Error(
                    "fn gave other results when the backward pass called it again, so the gradient would be wrong. "
                    "Draw random numbers from torch's default generator, and until then change nothing that fn or "
                    "the model's head reads, such as a loop's variable."
                )


def _require_rows(result: Any, count: int) -> None:
    if not isinstance(result, Tensor):
        raise Error(f"fn must return a tensor or a tuple of tensors, not a {type(result).__name__}.")
    if not result.ndim:
        raise Error(
            "fn returned a scalar, but it sees only some of the labels at a time. Return a row for each label, as "
            "reduction='none' does, and sum the result of at_labels."
        )
    if len(result) != count:
        raise Error(
            f"fn was given {count} labels and returned shape {list(result.shape)}. Return a row for each label, and "
            "several results as a tuple."
        )


def _with_row_of_zeros(values: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])
