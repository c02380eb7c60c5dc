"""From weights to how much of each dataset an epoch holds."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from numbers import Real
from typing import Any

from plait._core.arguments import require_count
from plait._core.errors import SpecError, show, suggest
from plait._data.streaming.mixture import Weights


@dataclass(frozen=True)
class Quotas:
    """For each of the first epochs, each dataset's amount in the `unit`. The last list holds from then on."""

    unit: str
    amounts: list[list[int]]

    def between(self, dataset: int, epoch: int) -> tuple[int, int]:
        """Return how much of a dataset has come when an epoch starts, and when it ends."""
        listed = [amounts[dataset] for amounts in self.amounts]
        before = sum(listed[:epoch]) + max(epoch - len(listed), 0) * listed[-1]
        return before, before + listed[min(epoch, len(listed) - 1)]


def apportion(weights: Sequence[float], size: int) -> list[int]:
    """Divide `size` into whole numbers by weight. Those that lose most by rounding down are rounded up instead."""
    total = sum(map(Fraction, weights))
    exact = [Fraction(weight) * size / total for weight in weights]
    amounts = list(map(math.floor, exact))
    losers = sorted(range(len(exact)), key=lambda number: amounts[number] - exact[number])
    for number in losers[: size - sum(amounts)]:
        amounts[number] += 1
    return amounts


def tempered(sizes: Sequence[int], temperature: Any) -> list[float]:
    if not _is_number(temperature) or not temperature > 0:
        raise SpecError(f"temperature must be a number above 0, not {show(temperature)}.")
    # Rounded, since the last bits of a power may differ between machines, whose ranks must agree.
    return [float(f"{(size / max(sizes)) ** (1 / temperature):.12g}") for size in sizes]


def read_weights(weights: Any, names: Sequence[str]) -> list[list[float]]:
    """Check a user's mapping or list of mappings, and return a list of weights for each epoch."""
    epochs = [weights] if isinstance(weights, Mapping) else weights
    if not isinstance(epochs, Sequence) or not epochs or not all(isinstance(each, Mapping) for each in epochs):
        raise SpecError(
            f"weights must map the datasets' names to numbers, or be a list with such a mapping for each epoch, "
            f"not {show(weights)}."
        )
    for each in epochs:
        require_names("weights", each, names)
        for name, weight in each.items():
            if not _is_number(weight) or not 0 <= weight < math.inf:
                raise SpecError(f"The weight of {show(name)} must be a number of at least 0, not {show(weight)}.")
        if not any(each.values()):
            raise SpecError("All weights of an epoch are 0. Give at least one dataset more.")
    return [[float(each[name]) for name in names] for each in epochs]


def is_by_step(weights: object) -> bool:
    return isinstance(weights, Mapping) and any(isinstance(each, Mapping) for each in weights.values())


def read_schedule(weights: Any, names: Sequence[str]) -> Weights:
    """Check the weights of a streaming mix, which may also map steps to the weights that hold from there on."""
    if not is_by_step(weights):
        epochs = read_weights(weights, names)
        return Weights("epoch", list(range(len(epochs))), epochs)
    for step in weights:
        require_count("A step in weights", step, least=0)
    if 0 not in weights:
        raise SpecError(f"weights change at the steps {show(sorted(weights))}. Give those for step 0 too.")
    steps = sorted(weights)
    return Weights("step", [int(step) for step in steps], read_weights([weights[step] for step in steps], names))


def require_names(argument: str, given: Mapping[str, Any], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            raise SpecError(f"{argument} names {show(name)}, which is not in the mix. {suggest(name, names)}.")
    if missing := [name for name in names if name not in given]:
        raise SpecError(f"{argument} lacks {show(missing)}. Give a number for each dataset of the mix.")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
