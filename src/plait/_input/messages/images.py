"""The images among a message's parts.

A message keeps its images in order, and its text has `IMAGE` in the place of each. So the parts

    [{"type": "text", "text": "Is "}, {"type": "image", "path": "a.png"}, {"type": "text", "text": " an owl?"}]

become the text "Is " + IMAGE + " an owl?" and the images [{"path": "a.png"}].
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from plait._input.unread import is_filled

# Unicode reserves these code points for a program's inner use.
IMAGE = "\ufdd4"
NEXT_PART = "\ufdd5"  # between two texts of a message with images, since a template may write something there
_PART_BOUNDS = re.compile(f"({IMAGE})|{NEXT_PART}")

_IMAGE_TYPES = ("image", "image_url", "input_image")
_HOLDING_KEYS = ("image", "image_url", "url", "path", "base64", "bytes")
_GEMINIS_KEYS = ("inlineData", "inline_data", "fileData", "file_data")
KEYS_OF_AN_IMAGE = frozenset({*_HOLDING_KEYS, *_GEMINIS_KEYS, "type", "source", "text", "detail", "cache_control"})
IN_THE_COLUMN = "plait: the next image of the column"


def image_in(block: dict[str, Any]) -> Any:
    """Return the image in a block without nulls, as `read_image` takes it. Return None for any other block."""
    kind = block.get("type")
    if kind is None:
        for key in _GEMINIS_KEYS:
            inner = block.get(key)
            if isinstance(inner, dict) and str(inner.get("mimeType") or inner.get("mime_type")).startswith("image/"):
                return {"base64": inner.get("data"), "url": inner.get("fileUri") or inner.get("file_uri")}
        image = block.get("image")
        if isinstance(image, dict) and isinstance(image.get("source"), dict):  # Bedrock's
            return image["source"]
        return None if image is None or block.get("text") else {"image": image}
    if kind not in _IMAGE_TYPES or block.get("text") or block.get("file_id"):
        return None
    if isinstance(source := block.get("source"), dict):  # Anthropic's
        return {"base64": source.get("data"), "url": source.get("url")}
    return {key: block[key] for key in _HOLDING_KEYS if is_filled(block.get(key))} or IN_THE_COLUMN


def join_parts(parts: Sequence[str]) -> str:
    """Join a message's texts and its `IMAGE`s."""
    return NEXT_PART.join(parts) if IMAGE in parts else "".join(parts)


def parts_of(text: str) -> list[str]:
    """Split the text of a message with images into its texts and its `IMAGE`s."""
    return [part for part in _PART_BOUNDS.split(text) if part]
