"""Running sequences through a model, alone and in a pack."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._core.errors import Error
from plait._core.ragged import Array, owners
from plait._layouts import Layout
from plait._models import trials
from plait._models.anatomy import input_device
from plait._spec.batch import as_tensors, new_batch

Sequence = dict[str, Array]
"""One sequence's `input_ids`, and its `token_type_ids` if the stream has them."""

_SAME = 1e-4


class NoOutputsByToken(Error):
    pass


class Finding(NamedTuple):
    matches: bool
    difference: float
    problem: str


class Trial:
    """Holds each sequence's outputs alone, to compare packs with.

    Args:
        call: What runs the model, if that is not the model itself.
        margin: How many times the rounding still matches, where no `tolerance` is given.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        sequences: list[Sequence],
        tolerance: float | None,
        *,
        call: Callable[..., Any] | None = None,
        margin: int = 1,
    ) -> None:
        self._model, self._device = call or model, input_device(model)
        self._lengths = [len(sequence["input_ids"]) for sequence in sequences]
        self._joined = {key: np.concatenate([one[key] for one in sequences])[None] for key in sequences[0]}
        with trials.noting_dtypes() as dtypes:
            self._alone = [self._run(_as_batch(sequence)) for sequence in sequences]
        self._tolerance = margin * trials.rounding(model, self._alone[0], dtypes) if tolerance is None else tolerance
        # Experts round by how many tokens each one gets, and quantized layers may scale by all of a call's
        # values. There a neighbour's tokens do move the last bits.
        has_experts = any("expert" in name.lower() for name, _ in model.named_modules())
        rounds_together = has_experts or getattr(model, "is_quantized", False)
        self._neighbours_tolerance = self._tolerance if rounds_together or tolerance is not None else margin * _SAME

    @property
    def is_rough(self) -> bool:
        """Whether rounding is large enough to hide a small fault."""
        return self._tolerance > 10 * _SAME

    def compare(self, layout: Layout, keys: Collection[str] | None = None) -> Finding:
        """With `keys` the model gets only those, and an `attention_mask` of ones if the layout has none."""
        structure = layout.canvas(np.array(self._lengths)).structure()
        if keys is not None:
            structure.setdefault("attention_mask", np.ones_like(self._joined["input_ids"]))
            structure = {key: value for key, value in structure.items() if key in keys}
        try:
            packed = self._run(self._joined | structure).split(self._lengths)
        except Exception as error:  # models refuse a pack or a mask in many ways, and each is an answer
            return Finding(False, float("inf"), f"the model raises {trials.first_line(error)}")
        difference = _largest_difference(packed, self._alone)
        if not difference <= self._tolerance:
            return Finding(
                False, difference, f"a sequence's outputs differ by {difference:.2%} from those it gets alone"
            )
        if self._tolerance > self._neighbours_tolerance and (leak := self._leak(structure, packed)):
            return Finding(
                False, max(difference, leak), f"a sequence's outputs change by {leak:.2%} with its neighbours' tokens"
            )
        return Finding(True, difference, "")

    def _leak(self, structure: Mapping[str, Any], packed: tuple[Tensor, ...]) -> float:
        """In half precision a leak can be smaller than the rounding. Packs of one shape round alike, so it shows."""
        ids, changes = self._joined["input_ids"], []
        for kept in (slice(0, None, 2), slice(1, None, 2)):
            is_kept = np.isin(owners(np.array(self._lengths)), np.arange(len(packed))[kept])
            other = self._joined | {"input_ids": np.where(is_kept, ids, np.roll(ids[:, ::-1], 1))}
            changes.append(
                _largest_difference(self._run(other | dict(structure)).split(self._lengths)[kept], packed[kept])
            )
        again = self._run(self._joined | dict(structure)).split(self._lengths)  # some kernels differ from run to run
        noise = max(self._neighbours_tolerance, 4 * _largest_difference(again, packed))
        return max(changes) if max(changes) > noise else 0.0

    def _run(self, inputs: Mapping[str, Any]) -> Tensor:
        """The first output with a vector for each token, as [tokens, size]."""
        output = self._model(**as_tensors(new_batch(copy.deepcopy(inputs))).to(self._device))
        for values in trials.tensors_in(output):
            if values.ndim == 3 and values.shape[:2] == inputs["input_ids"].shape:
                return values[0]
        raise NoOutputsByToken(
            "The model gives no logits or hidden states for each token, so a pack would be one record to it. "
            "Check the model under its head, such as model.base_model, and pool with plait.ops.pool."
        )


def sliding_reach(config: Any) -> int | None:
    """How far a token sees in the model's sliding layers, if it has any."""
    layers = getattr(config, "layer_types", None)
    if layers and "sliding_attention" not in layers:
        return None
    if window := getattr(config, "local_attention", None):
        return int(window) // 2
    window = getattr(config, "sliding_window", None)
    return window - 1 if isinstance(window, int) and window > 1 else None


def _largest_difference(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    return torch.stack(list(map(trials.difference, actual, expected))).max().item()


def _as_batch(sequence: Sequence) -> Sequence:
    return {key: values[None] for key, values in sequence.items()} | {
        "attention_mask": np.ones_like(sequence["input_ids"])[None]
    }
