"""The few places of a stream at which a caller needs a backbone's last states."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module


class Places(NamedTuple):
    """Rows and columns in a stream of this `width`."""

    row: Tensor
    col: Tensor
    width: int

    def cells(self, width: int) -> Tensor:
        """Numbered row by row. Columns count from the right, since PEFT may put a prompt of its own in front."""
        return self.row * width + self.col + (width - self.width)

    def of(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self.cells(values.shape[1]).to(values.device))


_WANTED: ContextVar[tuple[Module, Places] | None] = ContextVar("plait_wanted", default=None)


@contextmanager
def wanting(backbone: Module, places: Places) -> Iterator[None]:
    """Let a compacted backbone give its last states at these places alone, as [places, size]."""
    token = _WANTED.set((backbone, places))
    try:
        yield
    finally:
        _WANTED.reset(token)


def wanted_of(backbone: Module) -> Places | None:
    wanted = _WANTED.get()
    return wanted[1] if wanted and wanted[0] is backbone else None
