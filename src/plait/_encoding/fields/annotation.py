"""What the fields have in common that say something about places in a sibling stream."""

from __future__ import annotations

from plait._encoding.fields.node import FieldPath, Node


class Annotation(Node):
    """A stream of text learns of it in `serve`, and then sets its `slot` and its `row_bounds`.

    Attributes:
        slot: The column of the stream's template that it speaks of. None for a stream of ready tokens.
        reads_words: Whether that column is a list of words.
        leads_back: Whether the stream needs `offsets` in inference, to turn a prediction into text.
    """

    reads_words = False
    leads_back = False

    def __init__(self, where: FieldPath, stream: str, slot: str | None) -> None:
        super().__init__(where)
        self.slot, self.needs = slot, (stream,)
        self.stream_path = self.path.removesuffix(self.name) + stream
