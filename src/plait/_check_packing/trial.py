"""Running sequences through a model, alone and in a pack."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._check_packing.sequences import Sequence
from plait._core.errors import Error
from plait._layouts import Layout
from plait._models import trials


class Finding(NamedTuple):
    matches: bool
    difference: float
    problem: str


class Trial:
    """Holds each sequence's outputs alone, to compare packs with."""

    def __init__(self, model: torch.nn.Module, sequences: list[Sequence], tolerance: float | None) -> None:
        self._model, self._device = model, next(model.parameters()).device
        self._lengths = [len(sequence["input_ids"]) for sequence in sequences]
        self._joined = {key: np.concatenate([one[key] for one in sequences])[None] for key in sequences[0]}
        self._alone = [self._run(_as_batch(sequence)) for sequence in sequences]
        self._tolerance = trials.rounding(model, self._alone[0]) if tolerance is None else tolerance

    def compare(self, layout: Layout) -> Finding:
        try:
            packed = self._run(self._joined | layout.canvas(np.array(self._lengths)).structure())
        except Exception as error:  # models refuse a pack or a mask in many ways, and each is an answer
            return Finding(False, float("inf"), f"the model raises {trials.first_line(error)}")
        differences = map(trials.difference, packed.split(self._lengths), self._alone)
        difference = torch.stack(list(differences)).max().item()
        problem = f"a sequence's outputs differ by {difference:.2%} from those it gets alone"
        return Finding(difference <= self._tolerance, difference, problem)

    def _run(self, inputs: Mapping[str, Any]) -> Tensor:
        """The first output with a vector for each token, as [tokens, size]."""
        output = self._model(**self._on_device(inputs))
        outputs = [output] if isinstance(output, Tensor) else output.values() if isinstance(output, Mapping) else output
        for values in outputs:
            if isinstance(values, Tensor) and values.ndim == 3 and values.shape[:2] == inputs["input_ids"].shape:
                return values[0]
        raise Error(
            "The model gives no logits or hidden states for each token, so a pack would be one record to it. "
            "Check the model under its head, such as model.base_model, and pool with plait.ops.pool."
        )

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._on_device(inner) for key, inner in value.items()}
        return torch.from_numpy(value).to(self._device) if isinstance(value, np.ndarray) else value


def _as_batch(sequence: Sequence) -> Sequence:
    return {key: values[None] for key, values in sequence.items()} | {
        "attention_mask": np.ones_like(sequence["input_ids"])[None]
    }
