"""Trying a model out on a few tokens, and telling a real difference from rounding.

Rounding is measured. With the embeddings nudged one way and then the other, the mean of the two results must equal the
result without a nudge, up to the square of the nudge. What is left is rounding, whatever the types and kernels are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from plait._core.ragged import Array
from plait._core.randomness import draw_below, hash_with
from plait._model.anatomy import is_compiled
from plait._model.forwards import intercepting

TrialRun = Callable[[], Mapping[str, Tensor]]
"""Calls the model, and returns its outputs by name, each as [tokens, size]."""

GRADIENT = "gradient"  # the name under which the gradient at the embeddings stands among the outputs
NEGLIGIBLE = 1e-4  # a smaller relative difference never counts
MARGIN = 4  # the tolerance is so many times the rounding
NUDGE = 2**-10  # enough to change how half precision rounds, and its square is lost in float32's rounding
_DIRECTIONS = 61  # ids that are equal modulo this are nudged alike
_LENGTHS = (9, 5, 14, 6)


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Run the model without dropout, gradients or compiling, and leave each of its modules in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        for module, _ in modes:
            # On a CPU, a call in evaluation mode repacks these weights for good, and they then have no backward pass.
            if type(module).__module__.startswith("bitsandbytes."):
                module.training = True
        with torch.no_grad(), ExitStack() as contexts:
            # A caller's activation checkpoint must not count what a trial saves: its second pass makes no trial.
            contexts.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            if hasattr(torch.compiler, "set_stance") and any(map(is_compiled, model.modules())):
                contexts.enter_context(torch.compiler.set_stance("force_eager"))
            yield
    finally:
        for module, training in modes:
            module.training = training
        torch.clear_autocast_cache()  # the next call must not reuse weights that were cast without gradients


def random_rows(config: Any, *, longer: int | None = None, limit: int | None = None) -> list[Array]:
    """Return a few short rows of seeded ids, and a last one of length `longer`. None is longer than `limit`."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    limits = [each for each in (limit, getattr(config, "max_position_embeddings", None)) if each and each > 0]
    lengths = [min([length, *limits]) for length in (*_LENGTHS, longer) if length]
    ids = draw_below(hash_with(np.arange(sum(lengths)), 0), getattr(config, "vocab_size", 100) - 1)
    if (pad_id := getattr(config, "pad_token_id", None)) is not None:
        ids += ids >= pad_id  # skip the padding id, whose position RoBERTa would not count
    return np.split(ids, np.cumsum(lengths)[:-1])


def top_level_tensors(output: Any) -> list[Tensor]:
    """Return the tensors that a module returned itself, without nested ones such as all layers' hidden states."""
    if isinstance(output, Mapping):
        output = list(output.values())
    values = output if isinstance(output, tuple | list) else [output]
    return [value for value in values if isinstance(value, Tensor)]


def describe_error(error: Exception) -> str:
    """Return the error as "ValueError (its first line)", to quote in another message."""
    words = str(error).partition("\n")[0].rstrip(".")
    return f"{type(error).__name__} ({words})"


class Mismatch(NamedTuple):
    name: str
    difference: float


class Reference:
    """The results of a plain `run` of a model in evaluation mode, to compare other runs with.

    Args:
        gradients: Whether to compare the gradient at the embeddings too, if the plain run has one. That passes through
            every layer's backward pass, and takes no memory for the gradients of the weights.
    """

    def __init__(self, model: Module, run: TrialRun, *, gradients: bool = False) -> None:
        self._embeddings = _embeddings_of(model)
        self._has_gradients = gradients
        try:
            self._expected = self._observe(run)
        except RuntimeError as error:  # some kernels are for inference alone
            if not gradients or isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            self._has_gradients = False
            self._expected = self._observe(run)
        up, down = self._observe(run, sign=1), self._observe(run, sign=-1)
        rounding = differences({name: (up[name] + down[name]) / 2 for name in self._expected}, self._expected)
        self._gradient_tolerance = MARGIN * rounding.pop(GRADIENT, math.nan) + 10 * NEGLIGIBLE
        if not math.isfinite(self._gradient_tolerance):  # there is no gradient, or it overflows in the plain run too
            self._has_gradients = False
            self._expected.pop(GRADIENT, None)
        self.tolerance = max(NEGLIGIBLE, MARGIN * max(rounding.values()))
        # Experts round by how many tokens each one gets, and quantized layers may scale by all of a call's values.
        has_experts = any("expert" in name.lower() for name, _ in model.named_modules())
        self._rounds_by_batch = has_experts or getattr(model, "is_quantized", False)

    @property
    def is_rough(self) -> bool:
        """Whether rounding is large enough to hide a small error."""
        return self.tolerance > 10 * NEGLIGIBLE

    def compare(self, run: TrialRun) -> dict[str, float]:
        """Return the relative difference of each of the run's outputs from the plain run's."""
        return differences(self._observe(run), self._expected)

    def mismatch(self, found: Mapping[str, float], tolerance: float | None = None) -> Mismatch | None:
        """Return the first of the differences that is too large, or is NaN."""
        if tolerance is None:
            tolerance = self.tolerance
        for name, size in found.items():
            limit = max(tolerance, self._gradient_tolerance) if name == GRADIENT else tolerance
            if not size <= limit:
                return Mismatch(name, size)
        return None

    def change(self, run: TrialRun, other: TrialRun) -> float:
        """Return how much the outputs change between two runs of one shape, or 0 if the change is noise.

        Such runs round alike. So if they differ only in a neighbour's tokens, a leak shows in any precision.
        """
        first = run()
        noise = max(differences(run(), first).values())  # some kernels differ from run to run
        change = max(differences(other(), first).values())
        tolerance = self.tolerance if self._rounds_by_batch else max(NEGLIGIBLE / 10, MARGIN * noise)
        return 0.0 if change <= tolerance else change

    def _observe(self, run: TrialRun, sign: int = 0) -> dict[str, Tensor]:
        """Run with the embeddings nudged by `sign`, and return the outputs and any gradient."""
        nudge = _Nudge(sign)
        with intercepting(self._embeddings, nudge), torch.set_grad_enabled(self._has_gradients):
            outputs = {name: values.float() for name, values in run().items()}
            if self._has_gradients and nudge.probe is not None:
                loss = sum((values * _noise(values.shape, values.device)).sum().cpu() for values in outputs.values())
                [outputs[GRADIENT]] = torch.autograd.grad(loss, nudge.probe)  # type: ignore[arg-type]
        return {name: values.detach() for name, values in outputs.items()}


class _Nudge:
    """Scales the input embeddings a little. It goes by ids, so it does the same however the tokens are laid out."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self.probe: Tensor | None = None  # zeros, which are added for the sake of their gradient

    def __call__(self, _module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        states = forward(*args, **kwargs)
        if not (args and isinstance(states, Tensor)) or args[0].shape != states.shape[:-1]:
            return states
        directions = _noise((_DIRECTIONS, states.shape[-1]), states.device)
        if self.probe is None:
            self.probe = torch.zeros_like(directions, requires_grad=True)
        rows = args[0].to(states.device) % _DIRECTIONS
        size = self._sign * max(NUDGE, torch.finfo(states.dtype).eps / 2)
        return (states * (1 + size * directions[rows]) + self.probe[rows]).to(states.dtype)


def differences(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """Return the relative difference for each expected output. It is infinite if the output is missing."""
    return {name: _difference(actual.get(name), values) for name, values in expected.items()}


def _difference(actual: Tensor | None, expected: Tensor) -> float:
    if actual is None or actual.shape != expected.shape:
        return math.inf
    actual, expected = actual.float(), expected.float()
    if expected.shape[1] > 1:  # centre each token's outputs, as GPT-2's logits share an offset that would hide a leak
        actual, expected = actual - actual.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-12))


def _embeddings_of(model: Any) -> list[Module]:
    """Return the model's input embeddings in a list, which is empty if it has none."""
    with suppress(AttributeError, NotImplementedError):
        embeddings = model.get_input_embeddings()
        return [] if embeddings is None else [embeddings]
    found: list[Module] = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    return found[:1]


def _noise(shape: tuple[int, ...], device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
