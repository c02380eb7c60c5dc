"""The forms in which a record holds an image."""

from __future__ import annotations

import base64
import io
import os
import re
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

import xxhash

from plait._core.errors import Error, Fault, show
from plait._input.file_access import FileAccess, file_checksum
from plait._input.images.decoding import as_png, format_of, upright_size, video_or_audio
from plait._input.images.stored import StoredImage

_KEYS = ("bytes", "base64", "image", "image_url", "url", "path")  # `datasets` gives a path beside the bytes
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{32}[A-Za-z0-9+/\r\n]*+={0,2}\s*")
_MEDIA_CLASSES = ("AudioDecoder", "VideoDecoder", "VideoReader")


def read_image(value: Any, access: FileAccess) -> StoredImage:
    """Read an image's header and hash its file. Raise a `Fault`, which names no column, if it cannot be used.

    The value is a path, bytes, a URL, a data URL, bare base64, a PIL image, or an object that holds one of those under
    "bytes", "base64", "image", "image_url", "url" or "path", as `datasets`, OpenAI and transformers write it.
    """
    if isinstance(value, Mapping):
        if key := next((key for key in _KEYS if value.get(key) is not None), None):
            is_encoded = key in ("bytes", "base64") and isinstance(value[key], str) and value[key][:5] != "data:"
            return read_image(_from_base64(value[key]) if is_encoded else value[key], access)
        if any(value.get(key) is not None for key in ("video", "audio", "sampling_rate")):
            raise video_or_audio("it")
    if is_pil_image(value):
        return _from_bytes(as_png(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return _from_bytes(bytes(value))
    if isinstance(value, str | os.PathLike) and str(value).strip():
        return _from_text(os.fspath(value), access)
    if type(value).__name__ in _MEDIA_CLASSES:
        raise video_or_audio("it")
    problem = f"an image must be a path, bytes, a data URL or a PIL image, not {show(value)}"
    cure = "Convert it with map=, an array with PIL.Image.fromarray"
    if isinstance(value, list):
        cure += ". Several images need a Group"
    raise Fault("wrong type", None, problem, cure)


def is_pil_image(value: object) -> bool:
    library = sys.modules.get("PIL.Image")  # a user who has such an image has imported it
    return library is not None and isinstance(value, library.Image)


def as_json(value: object) -> dict[str, str] | None:
    """Return bytes or a PIL image in a form that survives JSON and that `read_image` reads. Else return None."""
    data = as_png(value) if is_pil_image(value) else value
    return {"base64": base64.b64encode(data).decode()} if isinstance(data, bytes | bytearray | memoryview) else None


def _from_text(text: str, access: FileAccess) -> StoredImage:
    if text[:5].lower() == "data:":
        header, _, data = text.partition(",")
        if header[5:].lower().startswith(("video/", "audio/")):
            raise video_or_audio("the data URL")
        return _from_bytes(
            _from_base64(data)
            if header.lower().endswith(";base64")
            else unquote_to_bytes(data.encode(errors="replace"))
        )
    if _URL.match(text):
        from plait._input.images.fetching import fetch  # urllib takes long to import

        return _from_bytes(fetch(text, access))
    if _is_bare_base64(text) and not os.path.exists(access.absolute(text) or ""):  # noqa: PTH110
        return _from_bytes(_from_base64(text))
    return _from_file(text, access)


def _is_bare_base64(text: str) -> bool:
    """Tell whether the text has only base64's letters, so no dot, and stands for the start of an image's file."""
    return bool(_BASE64.fullmatch(text) and format_of(base64.b64decode(text[:32])))


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()).rstrip("=") + "==", altchars="-_")
    except ValueError:
        raise Fault("unreadable image", None, f"{show(text)} is not valid base64", "Encode the image again") from None


def _from_bytes(data: bytes) -> StoredImage:
    size = upright_size(io.BytesIO(data), "the image")
    return StoredImage(*size, xxhash.xxh3_128_digest(data), len(data), None, data)


def _from_file(name: str, access: FileAccess) -> StoredImage:
    try:
        path = access.permitted_path(name)
        checksum, file_size = file_checksum(path)
        with open(path, "rb") as file:  # noqa: PTH123
            return StoredImage(*upright_size(file, path), checksum, file_size, path)
    except Error:
        raise
    except OSError as error:
        why = str(error.strerror).lower()
    except ValueError:
        why = "no path has such a character"
    cure = "Correct the path, or skip such records with on_error='skip'"
    if access.start and not name.startswith(("/", "file://")):
        cure = f"A relative path counts from {access.start}. {cure}"
    raise Fault("missing image", None, f"the image {name[:300]!r} cannot be read ({why})", cure)
