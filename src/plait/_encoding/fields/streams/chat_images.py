"""A chat's images: read from its record, stored with its rows, and turned into pixels for a batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from plait._core.arrays import ragged_arrays, ragged_in
from plait._core.errors import Fault, show
from plait._core.ragged import Array, Ragged, ranges
from plait._core.randomness import hash_with
from plait._encoding.fields.items import Items
from plait._encoding.fields.node import BatchContext
from plait._encoding.fields.streams.features import Feature
from plait._encoding.fields.streams.names import StreamArrayNames
from plait._encoding.fields.streams.stream import StreamRows
from plait._encoding.fields.streams.token_rows import joined
from plait._encoding.text.token_row import TokenRow
from plait._encoding.vision.pixels import process_once_each
from plait._encoding.vision.running import Processor
from plait._input.images import StoredImage, image_arrays, images_in, read_image
from plait._input.messages.image_columns import IMAGE_COLUMNS, images_in_column, with_images
from plait._input.messages.images import IMAGE, NEXT_PART, InTheColumn
from plait._input.messages.messages import Message

_NO_TOKEN = 1 << 31  # no id has this bit


class ImageColumns:
    """Reads the images of one chunk's chats. `markers` says whether "<image>" in a text stands for an image."""

    def __init__(self, items: Items, conversation: str, *, markers: bool) -> None:
        self._items, self._conversation, self._markers = items, conversation, markers
        self._columns = {name: items.media_column(name) for name in IMAGE_COLUMNS}
        self._read: dict[tuple[int, int], tuple[Any, StoredImage]] = {}

    def of(self, item: int) -> tuple[str, list[Any]]:
        """Return the name of the item's column of images, and its values."""
        filled = [
            (name, own) for name, column in self._columns.items() if (own := images_in_column(column[item], name))
        ]
        if len(filled) > 1:
            problem = "both this column and 'image' hold images"
            raise Fault("two image columns", "images", problem, "Leave one out with Source(drop=)")
        return filled[0] if filled else (IMAGE_COLUMNS[0], [])

    def put_into(self, messages: Sequence[Message], item: int) -> list[Message]:
        """Return the messages with all their images, as `StoredImage`s."""
        for index, message in enumerate(messages):
            if message.text.count(IMAGE) != len(message.images) or (NEXT_PART in message.text and not message.is_split):
                problem = "it has an image outside its content, or its text holds the noncharacter U+FDD4 or U+FDD5"
                raise Fault("bad text", f"{self._conversation}[{index}]", problem, "Remove that")
        column, values = self.of(item)
        messages = [
            message._replace(images=[self._image(each, item, self._conversation, index) for each in message.images])
            for index, message in enumerate(messages)
        ]
        images = [self._image(value, item, column, number) for number, value in enumerate(values)]
        return with_images(messages, images, column, markers=self._markers)

    def _image(self, value: Any, item: int, column: str, number: int) -> Any:
        """Read an image, once for all members of a record. A part that waits for the column's image stays."""
        if isinstance(value, InTheColumn):
            return value
        key = (self._items.owner(item), id(value))
        if key not in self._read:
            try:
                self._read[key] = value, read_image(value, self._items.access(item, column))  # held, so its id stays
            except Fault as fault:
                raise fault.in_field(column if column == "image" else f"{column}[{number}]") from None
        return self._read[key][1]


def refuse_images(messages: list[Message], column: str) -> list[Message]:
    """Return the messages of a chat that has no processor, unless one has an image."""
    for index, message in enumerate(messages):
        if message.images:
            cure = "Pass the model's processor in the tokenizer's place, or skip it with on_error='skip'"
            raise Fault("unread part", f"{column}[{index}]", "it has an image, which a tokenizer cannot read", cure)
    return messages


def refuse_image_tokens(text: str, column: str, processor: Processor) -> None:
    """Refuse a text that is not escaped and names a token that stands for an image, since no image would go with it."""
    for token in processor.traits.placeholders:
        if token in text:
            problem = f"its text has {show(token)}, a token that only an image may give"
            raise Fault("control token", column, problem, "Remove it, or leave out escape=False")


class _KeptImage(NamedTuple):
    """An image that survives its row's cut, with its text and its tokens' positions before the cut."""

    image: StoredImage
    text: str
    start: int
    stop: int


class ChatImages(Feature):
    """Stores each row's images, and gives a batch all that the processor gives besides ids and their mask."""

    def __init__(self, names: StreamArrayNames, processor: Processor) -> None:
        self._names, self._processor = names, processor
        self.inputs = (*processor.traits.token_types, *processor.traits.pixel_keys)
        self.token_arrays = (names.images, names.ids_by_image)

    def check(self, token_row: TokenRow) -> Fault | None:
        """Refuse a row whose cut took all its images, or one on which the tokens of another depend."""
        kept = _kept_images(token_row)
        if len(kept) == len(token_row.tokenized.rendered.images):
            return None
        cure = "Raise max_length, lower the processor's resolution, or skip such records with too_long='skip'"
        if not kept:
            problem = "the cut would leave it without any of its images, though the rest may speak of them"
            return Fault("too long", None, problem, cure)
        sizes = tuple((each.image.width, each.image.height) for each in kept)
        if self._processor.image_texts(sizes) == tuple(each.text for each in kept):
            return None
        problem = "the cut takes one of its images, and this processor would then give the others other tokens"
        return Fault("too long", None, problem, cure)

    def encode(self, token_rows: Sequence[TokenRow | None]) -> dict[str, Array]:
        names, rows = self._names, [[] if each is None else _kept_images(each) for each in token_rows]
        text_keys = np.array([_text_key(each.text) for row in rows for each in row], np.uint64)
        return {
            **image_arrays(names.images, [[each.image for each in row] for row in rows]),
            **ragged_arrays(names.image_texts, Ragged.from_lengths(text_keys, list(map(len, rows)))),
            names.ids_by_image: joined(token_rows, _ids_by_image, np.uint32),
        }

    def row_keys(self, token_rows: Sequence[TokenRow | None], keys: Array) -> Array:
        """Mix each row's images into the hash of its ids. A row without images keeps its hash."""
        rows = [[] if each is None else _kept_images(each) for each in token_rows]
        images = Ragged.from_lengths(
            np.array([each.image.key for row in rows for each in row], np.uint64), list(map(len, rows))
        )
        return keys + Ragged(hash_with(images.values, ranges(0, images.lengths)), images.offsets).reduce(np.add)

    def lay_out(self, rows: StreamRows, batch: BatchContext, stream: dict[str, Any]) -> None:
        for key, pairs in self._processor.traits.token_types.items():
            stream[key] = np.zeros_like(stream["input_ids"])
            for id, token_type in pairs:
                stream[key][stream["input_ids"] == id] = token_type
        chats = images_in(batch.arrays, self._names.images, rows.stored)
        if not any(chats):
            return
        processed = process_once_each(self._processor, chats)
        stored = ragged_in(batch.arrays, self._names.image_texts).take(rows.stored)
        if [_text_key(text) for texts in processed.texts for text in texts] != stored.values.tolist():
            problem = "the processor gives an image other tokens than its row was stored with"
            cure = "Prepare the data again, in a new folder, with the version of transformers that reads it"
            raise Fault("image tokens differ", None, problem, cure)
        stream.update(processed.pixels)


def _kept_images(token_row: TokenRow) -> list[_KeptImage]:
    rendered, kept = token_row.tokenized.rendered, []
    for start, end, image in rendered.images:
        first, stop = token_row.image_tokens(start, end)
        if token_row.survives(first, stop):
            kept.append(_KeptImage(image, rendered.segments[0][start:end], first, stop))
    return kept


def _ids_by_image(token_row: TokenRow) -> Array:
    """Return the row's ids, in which each token of an image is a hash of that image."""
    ids = token_row.ids.astype(np.uint32)
    for image, _, start, stop in _kept_images(token_row):
        hashes = hash_with(np.full(stop - start, image.key, np.uint64), np.arange(stop - start))
        ids[start:stop] = hashes.astype(np.uint32) | _NO_TOKEN
    return token_row.edited(ids, 0) if token_row.edits else ids


def _text_key(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())
