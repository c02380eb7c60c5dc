"""The images in a column beside a conversation, and their places in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._core.errors import Fault, show
from plait._input.messages.images import IMAGE, IN_THE_COLUMN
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
            messages[first] = messages[first]._replace(text=text, images=[IN_THE_COLUMN] * len(images))

    places = sum(image == IN_THE_COLUMN for message in messages for image in message.images)
    if places != len(images):
        problem = f"the count of images is {len(images)} here, and that of {what} in the conversation is {places}"
        cure = "Correct the record, or skip it with on_error='skip'"
        if not images and what.startswith(MARKER):
            cure = f"Give the images in the column {show(column)}. If {MARKER} is ordinary text, pass escape='always'"
        raise Fault("image count", column, problem, cure)
    waiting = iter(images)
    return [
        message._replace(images=[next(waiting) if image == IN_THE_COLUMN else image for image in message.images])
        if message.images
        else message
        for message in messages
    ]


def _with_markers_read(message: Message) -> Message:
    if message.role == "assistant":
        return message
    count = message.text.count(MARKER)
    return message._replace(text=message.text.replace(MARKER, IMAGE), images=[IN_THE_COLUMN] * count)
