"""Running sequences through a model alone and in a pack, and comparing the outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._core.errors import Error
from plait._core.ragged import Array, owners
from plait._encoding.layouts import LayoutSettings
from plait._encoding.spec.batch import as_tensors, new_batch
from plait._model.anatomy import input_device
from plait._model.trials import GRADIENT, Reference, describe_error, top_level_tensors


class NoOutputsByToken(Error):
    pass


class PackComparison(NamedTuple):
    """The largest relative difference, and a clause that says what is wrong. That is empty if the pack matches."""

    difference: float
    problem: str = ""


class PackTrial:
    """The outputs that some sequences get alone, to compare packs of them with.

    Args:
        sequences: Each one's `input_ids`, and its `token_type_ids` if the stream has them.
        forward: What runs the model, if that is not the model itself.
        gradients: Whether to compare the gradient at the embeddings too.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        sequences: list[dict[str, Array]],
        *,
        forward: Callable[..., Any] | None = None,
        gradients: bool = False,
    ) -> None:
        self._forward = forward or model
        self._device = input_device(model)
        self.lengths = [len(sequence["input_ids"]) for sequence in sequences]
        self._joined = {key: np.concatenate([each[key] for each in sequences])[None] for key in sequences[0]}
        self.alone = Reference(model, lambda: _numbered(map(self._run_alone, sequences)), gradients=gradients)

    def compare(
        self,
        layout: LayoutSettings,
        keys: Collection[str] | None = None,
        *,
        margin: int = 1,
        tolerance: float | None = None,
    ) -> PackComparison:
        """Run the sequences as one pack in this layout.

        Args:
            keys: Give the model only these of the layout's keys. An `attention_mask` that the layout lacks is all ones.
            margin: How many times the measured tolerance still matches.
            tolerance: The difference that still matches, in place of the measured one.
        """
        lengths, tokens = self.lengths, self._joined
        if layout.packed and (layout.packed.rows or 1) > 1:
            # They go into the last of two rows. The first has other tokens and other bounds, which must not matter.
            layout = replace(layout, width=sum(lengths), packed=replace(layout.packed, rows=2))
            lengths = lengths[::-1] + lengths
            tokens = {key: np.concatenate([row[:, ::-1], row]) for key, row in tokens.items()}
        structure = layout.for_lengths(np.array(lengths)).structure()
        if keys is not None:
            structure.setdefault("attention_mask", np.ones_like(tokens["input_ids"]))
            structure = {key: value for key, value in structure.items() if key in keys}
        pack = tokens | structure
        try:
            differences = self.alone.compare(partial(self._run_pack, pack))
        except Exception as error:  # models refuse a pack or a mask in many ways, and each is an answer
            return PackComparison(inf, f"the model raises {describe_error(error)}")
        largest = max(size for name, size in differences.items() if name != GRADIENT)
        mismatch = self.alone.mismatch(differences, margin * self.alone.tolerance if tolerance is None else tolerance)
        if mismatch and mismatch.name == GRADIENT:
            problem = f"the gradients differ by {mismatch.difference:.2%} from those of each sequence alone"
            return PackComparison(largest, problem)
        if mismatch:
            return PackComparison(largest, f"a sequence's outputs differ by {largest:.2%} from those it gets alone")
        if tolerance is None and self.alone.is_rough and (leak := self._leak(pack)):
            problem = f"a sequence's outputs change by {leak:.2%} with its neighbours' tokens"
            return PackComparison(max(largest, leak), problem)
        return PackComparison(largest)

    def _leak(self, pack: Mapping[str, Any]) -> float:
        """Return how much the even sequences change when the odd ones get other tokens, or the other way round."""
        ids = pack["input_ids"]
        changes = []
        for parity in (0, 1):
            is_kept = owners(np.array(self.lengths)) % 2 == parity
            other = {**pack, "input_ids": np.where(is_kept, ids, np.roll(ids[:, ::-1], 1))}
            run = partial(self._run_pack, watched=slice(parity, None, 2))
            changes.append(self.alone.change(partial(run, pack), partial(run, other)))
        return max(changes)

    def _run_alone(self, sequence: Mapping[str, Array]) -> Tensor:
        row = {key: values[None] for key, values in sequence.items()}
        return self._run(row | {"attention_mask": np.ones_like(row["input_ids"])})

    def _run_pack(self, pack: Mapping[str, Any], watched: slice = slice(None)) -> dict[str, Tensor]:
        return _numbered(self._run(pack).split(self.lengths)[watched])

    def _run(self, inputs: Mapping[str, Any]) -> Tensor:
        """Return the first output that has a vector for each token, as [tokens, size] of the last row."""
        output = self._forward(**as_tensors(new_batch(copy.deepcopy(inputs))).to(self._device))
        for values in top_level_tensors(output):
            if values.ndim == 3 and values.shape[:2] == inputs["input_ids"].shape:
                return values[-1]
        raise NoOutputsByToken(
            "The model gives no logits or hidden states for each token, so a pack would be one record to it. "
            "Check the model under its head, such as model.base_model, and pool with plait.ops.pool."
        )


def _numbered(outputs: Iterable[Tensor]) -> dict[str, Tensor]:
    return {f"sequence {number}": values for number, values in enumerate(outputs)}
