"""Put other columns' texts, such as a context, into a user's turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from plait._core.errors import Fault
from plait._input.messages.messages import Message

_SEPARATOR = "\n\n"


def inserted(
    messages: Sequence[Message], users: Sequence[int], values: Mapping[str, str]
) -> dict[int, list[tuple[str, str | None]]]:
    """The parts of those of the `users`' messages that get a text: at its `{column}`, or else before the first one's.

    Each part comes with its column. That is None for the message's own text, and "" for a separator.
    """
    parts: dict[int, list[tuple[str, str | None]]] = {number: [(messages[number].text, None)] for number in users}
    for column, value in reversed(list(values.items())):
        marker = f"{{{column}}}"
        own = ((number, place) for number in users for place, part in enumerate(parts[number]) if part[1] is None)
        host = next(((number, place) for number, place in own if marker in parts[number][place][0]), None)
        if host:
            number, place = host
            before, _, after = parts[number][place][0].partition(marker)
            parts[number][place : place + 1] = [(before, None), (value, column), (after, None)]
        elif value and users:
            parts[users[0]][:0] = [(value, column), (_SEPARATOR, "")]
        elif value:
            raise Fault("no user turn", column, "the conversation has no user turn to hold it", "Add one")
    return {number: own_parts for number, own_parts in parts.items() if len(own_parts) > 1}
