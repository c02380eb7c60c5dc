"""The images among a message's parts.

A message keeps its images in order, and its text has `IMAGE` in the place of each. So the parts

    [{"type": "text", "text": "Is "}, {"type": "image", "path": "a.png"}, {"type": "text", "text": " an owl?"}]

become the text "Is " + IMAGE + " an owl?" and the images [{"path": "a.png"}].
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plait._input.unread import is_filled

# Unicode reserves these code points for a program's inner use.
IMAGE = "\ufdd4"
NEXT_PART = "\ufdd5"  # between two parts of a message, since a template may write something there
_AN_IMAGE = re.compile(f"({IMAGE})")

_IMAGE_TYPES = ("image", "image_url", "input_image")
_HOLDING_KEYS = ("image", "image_url", "url", "path", "base64", "bytes")
_GEMINIS_KEYS = ("inlineData", "inline_data", "fileData", "file_data")
_KNOWN_KEYS = frozenset({*_HOLDING_KEYS, *_GEMINIS_KEYS, "type", "source", "text", "index", "detail", "cache_control"})
IMAGE_KEY = "image."
"""Among a message's keys, this comes before each unread key of its images' parts."""


@dataclass(frozen=True)
class InTheColumn:
    """Stands for an image of the column beside the chat: the one that its part's `index` names, or else the next."""

    index: Any = None


class JoinedParts(str):
    """A message's text that came as a list of parts, and remembers them. Any change to it gives a plain text."""

    parts: Sequence[str]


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
    return {key: block[key] for key in _HOLDING_KEYS if is_filled(block.get(key))} or InTheColumn(block.get("index"))


def unread_keys_of(block: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of an image's block that nothing reads, as keys for its message."""
    inner = block["image_url"] if isinstance(block.get("image_url"), dict) else {}
    return {f"{IMAGE_KEY}{key}": value for key, value in (inner | block).items() if key not in _KNOWN_KEYS}


def join_parts(parts: Sequence[str]) -> str:
    """Join a message's texts and its `IMAGE`s."""
    if not parts:
        return ""
    joined = JoinedParts((NEXT_PART if IMAGE in parts else "").join(parts))
    joined.parts = parts
    return joined


def parts_of(text: str) -> list[str]:
    """Split a message's text into its texts and its `IMAGE`s. A text is empty only if the record has such a part."""
    return [part for given in text.split(NEXT_PART) for part in _AN_IMAGE.split(given) if part or not given]
