"""Counting what `compact` saves, and saying so when training gains nothing from it."""

from __future__ import annotations

import warnings
from collections import Counter

import torch

_PATIENCE = 5  # training calls in a row


class Alarm:
    """Warns once. All the stacks of a model share one."""

    def __init__(self) -> None:
        self._has_rung = False

    def ring(self, name: str, reason: str) -> None:
        if not self._has_rung:
            self._has_rung = True
            warnings.warn(
                f"compact saves nothing on {name}: its training calls go through unchanged, since {reason}. The "
                "results are those of the plain model.",
                stacklevel=2,
            )


class CallCounts:
    """Of one stack's calls."""

    def __init__(self, alarm: Alarm) -> None:
        self.tokens = self.computed = 0
        self.unchanged: Counter[str] = Counter()
        self.alarm, self._streak = alarm, 0

    def add_served(self, tokens: int, computed: int) -> None:
        self.tokens += tokens
        self.computed += computed
        if torch.is_grad_enabled():
            self._streak = 0

    def add_unchanged(self, name: str, reason: str) -> None:
        self.unchanged[reason] += 1
        if torch.is_grad_enabled():
            self._streak += 1
            if self._streak >= _PATIENCE:
                self.alarm.ring(name, reason)
