"""Puts a chat's images into its rendered text: each image token becomes the image's text, as in the processor."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from plait._core.errors import Fault
from plait._encoding.chat.formatter import ChatFormatter
from plait._encoding.chat.markers import TextSource
from plait._encoding.chat.rendering import LocatedText, RenderedChat
from plait._encoding.text.rendered import PlacedImage
from plait._encoding.vision.running import Processor
from plait._input.messages.messages import Message


def insert_images(
    chat: RenderedChat, messages: Sequence[Message], formatter: ChatFormatter, processor: Processor
) -> tuple[RenderedChat, list[PlacedImage]]:
    """Return the chat with each image's text in it, and where those texts are.

    Each image also becomes one of its message's `located` texts, so that a message starts where its first image does.
    """
    token, escaped = processor.traits.image_token, set(chat.escaped)
    starts = [found.start() for found in re.finditer(re.escape(token), chat.text) if found.start() not in escaped]
    images = [(index, image) for index, message in enumerate(messages) for image in message.images]
    if len(starts) != len(images):
        problem = f"the count of images is {len(images)}, and that of {token} in the template's text is {len(starts)}"
        cure = "Put images only into messages in which the template shows them, or pass another chat_template="
        raise Fault("dropped image", None, problem, cure)
    if not images:
        return chat, []
    texts = processor.image_texts(tuple((image.width, image.height) for _, image in images))

    growth = [0, *accumulate(len(text) - len(token) for text in texts)]
    ends = [start + len(token) for start in starts]

    def moved(position: int) -> int:
        return position + growth[bisect_right(ends, position)]

    def filled(text: str) -> str:
        """Put the images into the chat's text, or into a prompt that starts as that does."""
        for start, own in zip(starts[::-1], texts[::-1], strict=True):
            if text.startswith(token, start):
                text = text[:start] + own + text[start + len(token) :]
        return text

    located = [LocatedText(moved(start), moved(end), source) for start, end, source in chat.located]
    placed, opening = [], formatter.before_image(token)
    for number, (start, end, (index, image)) in enumerate(zip(starts, ends, images, strict=True)):
        placed.append(PlacedImage(moved(start), moved(end), image))
        indent = len(texts[number]) - len(texts[number].lstrip())  # it may share a token with what comes before
        first = (
            moved(start) - len(opening) if opening and chat.text.endswith(opening, 0, start) else moved(start) + indent
        )
        located.append(LocatedText(first, moved(end), TextSource(index, "image", fragment=number)))
    with_images = chat._replace(
        text=filled(chat.text),
        located=sorted(located, key=lambda text: (text.start, text.end)),
        escaped=list(map(moved, chat.escaped)),
        generation_blocks=[(moved(start), moved(end)) for start, end in chat.generation_blocks],
        prompt_before=lambda index: filled(chat.prompt_before(index)),
    )
    return with_images, placed
