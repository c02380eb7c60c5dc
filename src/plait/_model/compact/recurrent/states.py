"""What a recurrent layer gets instead of transformers' cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait._model.compact.selecting import selected

SegmentState = dict[tuple[str, int], Tensor]
"""One segment's last state, with each tensor under its kind ("conv" or "recurrent") and its number."""


class StateCache:
    """Hands a layer the states that its segments start from, and keeps the states that they end with.

    It has the methods of transformers' cache, for one layer. That cache writes in place, which autograd cannot follow.
    """

    record_past = False

    def __init__(self, parents: Sequence[SegmentState], parent_of: Tensor) -> None:
        self.conv_states: dict[int, Tensor] = {}
        self.recurrent_states: dict[int, Tensor] = {}
        for kind, number in parents[0] if parents else ():
            stacked = torch.stack([state[kind, number] for state in parents])
            getattr(self, f"{kind}_states")[number] = selected(stacked, parent_of)
        self._last: SegmentState = {}

    def last_states(self) -> list[SegmentState]:
        """Return the last state of each segment."""
        by_segment = zip(*(values.unbind() for values in self._last.values()), strict=True)
        return [dict(zip(self._last, each, strict=True)) for each in by_segment]

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.conv_states.get(state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent_states.get(state_idx)

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int, **_: Any
    ) -> Tensor:
        """Return the convolution's new inputs, after its earlier ones."""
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
    def layers(self) -> dict[int, StateCache]:
        return defaultdict(lambda: self)
