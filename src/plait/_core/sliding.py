"""Copy runs of one length out of a flat array."""

from __future__ import annotations

import numpy as np

from plait._core.ragged import Array


class Sliding:
    """`Sliding(values, width)[starts]` is a new array whose row `i` is `values[starts[i]:starts[i] + width]`.

    Each run is one item of raw bytes, which NumPy gathers about twice as fast as a row of `sliding_window_view`.
    With `backwards`, `starts` count from the last run.
    """

    __slots__ = ("_dtype", "_runs", "_width")

    def __init__(self, values: Array, width: int, *, backwards: bool = False) -> None:
        self._dtype, self._width, step = values.dtype, width, values.itemsize
        runs: Array = np.ndarray(max(len(values) - width + 1, 0), f"V{width * step}", values, 0, (step,))
        self._runs = runs[::-1] if backwards else runs

    def __getitem__(self, starts: Array) -> Array:
        runs = self._runs[starts]  # `take` would first copy all the runs
        return np.ndarray((len(runs), self._width), self._dtype, runs)
