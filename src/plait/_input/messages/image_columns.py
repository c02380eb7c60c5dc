"""The images in a column beside a conversation, and their places in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._core.errors import Fault, show
from plait._input.messages.images import IMAGE, InTheColumn
from plait._input.messages.messages import Message
from plait._input.messages.tools import from_json_text
from plait._input.unread import is_filled

IMAGE_COLUMNS = ("images", "image")
MARKER = "<image>"


def images_in_column(value: Any, column: str) -> list[Any]:
    """Return a column's images. It holds one, a list, or a list as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = from_json_text(value, column)
    if getattr(value, "ndim", None) == 1:  # as pandas holds a list
        value = value.tolist()
    if isinstance(value, list | tuple):
        if any(isinstance(each, list | tuple) for each in value):
            problem = "it holds a list within a list, and a chat's images are one flat list"
            raise Fault("wrong type", column, problem, "Flatten it with map=, into the order of the conversation")
        return list(value)
    return [value] if is_filled(value) else []


def with_images(messages: Sequence[Message], images: Sequence[Any], column: str, *, markers: bool) -> list[Message]:
    """Give the messages the `images` of a column.

    Those go to the parts that hold no image, as in TRL, or else to the markers, as in LLaMA-Factory. If there are
    neither, they go before the first user's text, as in TRL. Without `markers`, "<image>" is ordinary text.
    """
    messages, what = list(messages), "parts for an image"
    if not any(message.images for message in messages):
        what = f"{MARKER} markers"
        messages = list(map(_with_markers_read, messages)) if markers else messages
        first = next((number for number, message in enumerate(messages) if message.role == "user"), None)
        if images and first is not None and not any(message.images for message in messages):
            text = IMAGE * len(images) + messages[first].text
            messages[first] = messages[first]._replace(text=text, images=[InTheColumn()] * len(images))
    elif markers and any(MARKER in message.text for message in messages if message.role != "assistant"):
        problem = f"the conversation has parts for its images, and also the marker {MARKER} in a text"
        cure = f"Remove the marker with map=. If {MARKER} is ordinary text, pass escape='always'"
        raise Fault("image count", None, problem, cure)

    places = [image for message in messages for image in message.images if isinstance(image, InTheColumn)]
    named = [_index_of(place, len(images), column) for place in places]
    unnamed = [number for number in range(len(images)) if number not in named]
    if named.count(None) != len(unnamed):
        count = named.count(None) + len(images) - len(unnamed)  # parts with the same index count once
        problem = f"the count of images is {len(images)} here, and that of {what} in the conversation is {count}"
        cure = "Correct the record, or skip it with on_error='skip'"
        if not images and what.startswith(MARKER):
            cure = f"Give the images in the column {show(column)}. If {MARKER} is ordinary text, pass escape='always'"
        raise Fault("image count", column, problem, cure)
    waiting = (images[unnamed.pop(0) if index is None else index] for index in named)
    return [
        message._replace(images=[next(waiting) if isinstance(each, InTheColumn) else each for each in message.images])
        if message.images
        else message
        for message in messages
    ]


def _index_of(place: InTheColumn, count: int, column: str) -> int | None:
    if not is_filled(place.index):
        return None
    if place.index not in range(count):  # pandas makes 1.0 of 1, which is in the range too
        problem = f"an image's part has the index {show(place.index)}, and the count of images is {count} here"
        raise Fault("image count", column, problem, "Make it a number that counts from 0, with map=")
    return int(place.index)


def _with_markers_read(message: Message) -> Message:
    if message.role == "assistant":
        return message
    count = message.text.count(MARKER)
    return message._replace(text=message.text.replace(MARKER, IMAGE), images=[InTheColumn()] * count)
