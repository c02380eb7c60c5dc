"""What a model's plain call gives, and how to tell a real difference from rounding.

Rounding is measured. With the embeddings nudged one way and then the other, the mean of the two results must equal the
result without a nudge, up to the square of the nudge. What is left is rounding, whatever the types and kernels are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from plait._model.forwards import replaced_forward

Run = Callable[[], Mapping[str, Tensor]]
"""Calls the model, and gives its outputs by name, each as [tokens, size]."""

SAME = 1e-4  # a smaller difference never counts
REFUSAL_MARGIN = 2  # a run is stopped only for so many times the tolerance
GRADIENT = "gradient"
_MARGIN = 4  # times the rounding
_NUDGE = 2**-10  # enough to change how half precision rounds, and its square is lost in float32's rounding
_DIRECTIONS = 61  # ids that are equal modulo this are nudged alike


class Mismatch(NamedTuple):
    name: str
    difference: float


class Reference:
    """The results of a plain `run` of a model in evaluation mode, to hold other runs to.

    Args:
        gradients: Whether to compare the gradient at the embeddings too, if the plain run has one. That passes through
            every layer's backward pass, and takes no memory for the gradients of the weights.
    """

    def __init__(self, model: Module, run: Run, *, gradients: bool = False) -> None:
        self._embedding = _embedding_of(model)
        self._has_gradients = gradients
        try:
            self.expected = self._observe(run, 0)
        except RuntimeError as error:  # some kernels are for inference alone
            if not gradients or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            self._has_gradients = False
            self.expected = self._observe(run, 0)
        up, down = self._observe(run, 1), self._observe(run, -1)
        rounding = {name: difference((up[name] + down[name]) / 2, values) for name, values in self.expected.items()}
        self._gradient_tolerance = _MARGIN * rounding.pop(GRADIENT, math.nan) + 10 * SAME
        if not math.isfinite(self._gradient_tolerance):  # there is none, or it overflows in the plain run too
            self._has_gradients = False
            self.expected.pop(GRADIENT, None)
        self.tolerance = max(SAME, _MARGIN * max(rounding.values()))
        # Experts round by how many tokens each one gets, and quantized layers may scale by all of a call's values.
        has_experts = any("expert" in name.lower() for name, _ in model.named_modules())
        self._rounds_together = has_experts or getattr(model, "is_quantized", False)

    @property
    def is_rough(self) -> bool:
        """Whether rounding is large enough to hide a small fault."""
        return self.tolerance > 10 * SAME

    def differences(self, run: Run) -> dict[str, float]:
        actual = self._observe(run, 0)
        return {name: difference(actual.get(name), values) for name, values in self.expected.items()}

    def mismatch(self, differences: Mapping[str, float], tolerance: float | None = None) -> Mismatch | None:
        """The first of the differences that is too large."""
        tolerance = self.tolerance if tolerance is None else tolerance
        for name, found in differences.items():
            if not found <= (max(tolerance, self._gradient_tolerance) if name == GRADIENT else tolerance):
                return Mismatch(name, found)
        return None

    def change(self, run: Run, other: Run) -> float:
        """How much the outputs change between two runs of one shape, or 0 if that is noise.

        Such runs round alike. So if they differ only in a neighbour's tokens, a leak shows in any precision.
        """
        first, again, second = run(), run(), other()  # some kernels differ from run to run
        noise, change = (max(difference(each[name], first[name]) for name in first) for each in (again, second))
        tolerance = self.tolerance if self._rounds_together else max(SAME / 10, _MARGIN * noise)
        return 0.0 if change <= tolerance else change

    def _observe(self, run: Run, sign: int) -> dict[str, Tensor]:
        nudge = _Nudge(sign)
        nudging = nullcontext() if self._embedding is None else replaced_forward(self._embedding, nudge)
        with nudging, torch.set_grad_enabled(self._has_gradients):
            outputs = {name: values.float() for name, values in run().items()}
            if self._has_gradients and nudge.probe is not None:
                loss = sum((values * _noise(values.shape, values.device)).sum().cpu() for values in outputs.values())
                [outputs[GRADIENT]] = torch.autograd.grad(loss, nudge.probe)  # type: ignore[arg-type]
        return {name: values.detach() for name, values in outputs.items()}


class _Nudge:
    """Stands in for the embeddings' `forward`. It goes by ids, so it does the same however the tokens are laid out."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self.probe: Tensor | None = None  # zeros, which are added for their gradient

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        states = forward(*args, **kwargs)
        if not (args and isinstance(states, Tensor)) or args[0].shape != states.shape[:-1]:
            return states
        directions = _noise((_DIRECTIONS, states.shape[-1]), states.device)
        if self.probe is None:
            self.probe = torch.zeros_like(directions, requires_grad=True)
        rows = args[0].to(states.device) % _DIRECTIONS
        size = self._sign * max(_NUDGE, torch.finfo(states.dtype).eps / 2)
        return (states * (1 + size * directions[rows]) + self.probe[rows]).to(states.dtype)


def difference(actual: Tensor | None, expected: Tensor) -> float:
    """Relative to the spread of each token's outputs, as GPT-2's logits share an offset that would hide a leak."""
    if actual is None or actual.shape != expected.shape:
        return float("inf")
    actual, expected = actual.float(), expected.float()
    if expected.shape[1] > 1:
        actual, expected = actual - actual.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-12))


def _embedding_of(model: Any) -> Module | None:
    with suppress(AttributeError, NotImplementedError):
        return model.get_input_embeddings()
    return next((module for module in model.modules() if isinstance(module, torch.nn.Embedding)), None)


def _noise(shape: tuple[int, ...], device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
