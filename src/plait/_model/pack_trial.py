"""Running sequences through a model, alone and in a pack."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._core.errors import Error
from plait._core.ragged import Array, owners
from plait._encoding.layouts import LayoutSettings
from plait._encoding.spec.batch import as_tensors, new_batch
from plait._model import trials
from plait._model.anatomy import input_device
from plait._model.reference import GRADIENT, Reference

Sequence = dict[str, Array]
"""One sequence's `input_ids`, and its `token_type_ids` if the stream has them."""


class NoOutputsByToken(Error):
    pass


class Finding(NamedTuple):
    matches: bool
    difference: float
    problem: str


class PackTrial:
    """Holds each sequence's outputs alone, to compare packs with.

    Args:
        call: What runs the model, if that is not the model itself.
        gradients: Whether to compare those too.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        sequences: list[Sequence],
        *,
        call: Callable[..., Any] | None = None,
        gradients: bool = False,
    ) -> None:
        self._model, self._device = call or model, input_device(model)
        self._lengths = [len(sequence["input_ids"]) for sequence in sequences]
        self._joined = {key: np.concatenate([one[key] for one in sequences])[None] for key in sequences[0]}
        self.alone = Reference(
            model, lambda: _numbered(self._run(_as_batch(sequence)) for sequence in sequences), gradients=gradients
        )

    def compare(
        self,
        layout: LayoutSettings,
        keys: Collection[str] | None = None,
        margin: int = 1,
        tolerance: float | None = None,
    ) -> Finding:
        """With `keys` the model gets only those, and an `attention_mask` of ones if the layout has none."""
        structure = layout.for_lengths(np.array(self._lengths)).structure()
        if keys is not None:
            structure.setdefault("attention_mask", np.ones_like(self._joined["input_ids"]))
            structure = {key: value for key, value in structure.items() if key in keys}
        pack = self._joined | structure
        try:
            differences = self.alone.differences(partial(self._run_pack, pack))
        except Exception as error:  # models refuse a pack or a mask in many ways, and each is an answer
            return Finding(False, float("inf"), f"the model raises {trials.first_line(error)}")
        largest = max(found for name, found in differences.items() if name != GRADIENT)
        if mismatch := self.alone.mismatch(
            differences, margin * self.alone.tolerance if tolerance is None else tolerance
        ):
            if mismatch.name == GRADIENT:
                problem = f"the gradients differ by {mismatch.difference:.2%} from those of each sequence alone"
            else:
                problem = f"a sequence's outputs differ by {largest:.2%} from those it gets alone"
            return Finding(False, largest, problem)
        if tolerance is None and self.alone.is_rough and (leak := self._leak(pack)):
            problem = f"a sequence's outputs change by {leak:.2%} with its neighbours' tokens"
            return Finding(False, max(largest, leak), problem)
        return Finding(True, largest, "")

    def _leak(self, pack: Mapping[str, Any]) -> float:
        """The even sequences are watched while the odd ones change, and then the other way round."""
        ids, changes = pack["input_ids"], []
        for parity in (0, 1):
            is_kept = owners(np.array(self._lengths)) % 2 == parity
            other = {**pack, "input_ids": np.where(is_kept, ids, np.roll(ids[:, ::-1], 1))}
            runs = (partial(self._run_pack, each, slice(parity, None, 2)) for each in (pack, other))
            changes.append(self.alone.change(*runs))
        return max(changes)

    def _run_pack(self, pack: Mapping[str, Any], watched: slice = slice(None)) -> dict[str, Tensor]:
        return _numbered(self._run(pack).split(self._lengths)[watched])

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


def _numbered(outputs: Iterable[Tensor]) -> dict[str, Tensor]:
    return {f"sequence {number}": values for number, values in enumerate(outputs)}


def _as_batch(sequence: Sequence) -> Sequence:
    return {key: values[None] for key, values in sequence.items()} | {
        "attention_mask": np.ones_like(sequence["input_ids"])[None]
    }
