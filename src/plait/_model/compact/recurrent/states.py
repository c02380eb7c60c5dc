"""What a recurrent layer gets in the place of transformers' cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait._model.compact.gathering import selected

State = dict[tuple[str, int], Tensor]
"""One segment's last state, by the kind and the number of each part."""


class States:
    """Hands a layer the states that its segments start from, and keeps those that they end with.

    The real cache writes in place, which the backward pass cannot follow. The methods are its, and are for one layer.
    """

    record_past = False

    def __init__(self, parents: Sequence[State], parent_of: Tensor) -> None:
        self.conv_states: dict[int, Tensor] = {}
        self.recurrent_states: dict[int, Tensor] = {}
        for kind, number in parents[0] if parents else ():
            stacked = torch.stack([state[kind, number] for state in parents])
            getattr(self, f"{kind}_states")[number] = selected(stacked, parent_of)
        self._last: State = {}

    def last_states(self) -> list[State]:
        """One for each segment."""
        parts = zip(*(values.unbind() for values in self._last.values()), strict=True)
        return [dict(zip(self._last, each, strict=True)) for each in parts]

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.conv_states.get(state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent_states.get(state_idx)

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: Any
    ) -> Tensor:
        """The convolution's new inputs, after its earlier ones."""
        if state_idx in self.conv_states:
            inputs = torch.cat([self.conv_states[state_idx], conv_states], -1)
        elif conv_states.shape[-1] < conv_kernel_size:
            inputs = torch.nn.functional.pad(conv_states, (conv_kernel_size - conv_states.shape[-1], 0))
        else:
            inputs = conv_states
        self._last["conv", state_idx] = inputs[..., -conv_kernel_size:]
        return inputs

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        self._last["recurrent", state_idx] = recurrent_states
        return recurrent_states

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return bool(self.conv_states or self.recurrent_states)

    def is_recording_past(self, layer_idx: int | None = None) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    @property
    def layers(self) -> dict[int, States]:
        return defaultdict(lambda: self)
