"""The base of the fields that say something about the tokens of a stream beside them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import cast

from plait._core.arrays import Arrays
from plait._encoding.fields.node import Node, Placement, Request
from plait._encoding.fields.streams.stream import StreamNode


class Annotation(Node):
    """It has a row for each of its stream's rows, so it follows that stream into its windows.

    Attributes:
        slot: The column of the stream's template that it is about. None for a stream of ready tokens.
        model_keys: Those of its `keys` that go to the model with the main stream, though they have no usual name.
    """

    model_keys: tuple[str, ...] = ()

    def __init__(self, where: Placement, request: Request) -> None:
        super().__init__(where)
        self.stream = cast(StreamNode, where.beside[request.stream])
        self.slot, self.row_bounds = self.stream.slot_of(request), self.stream.row_bounds

    @abstractmethod
    def marked_tokens(self, arrays: Arrays, row: int) -> Mapping[int, str]:
        """Return the positions that `inspect` underlines in a row of the stream, each with a text to show after it."""
