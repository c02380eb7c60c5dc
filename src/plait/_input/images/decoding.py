"""All that runs Pillow: an image's size from its header, its pixels, and a PIL image as the bytes of a file."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from plait._core.errors import Fault, SpecError

MAX_PIXELS = 89_478_485  # Pillow's own limit: 256 MB as RGB

_FORMATS = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftypavif",
}
_VIDEO_OR_AUDIO = re.compile(
    rb"....ftyp(?!hei|hev|mif1|msf1)|RIFF....(AVI |WAVE)|\x1aE\xdf\xa3|"
    rb"OggS|fLaC|ID3|FLV|\xff[\xfb\xf3\xf2\xf1]|\0\0\x01\xba",
    re.DOTALL,
)
_ORIENTATION, _TURNED = 274, (5, 6, 7, 8)  # EXIF's tag, and its values that swap width and height
_TIFF_WIDTH, _TIFF_HEIGHT = 256, 257
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_PNG_EXIF_KEYWORDS = (b"exif", b"Raw profile type exif", b"XML:com.adobe")
_SKIP = "or skip such records with on_error='skip'"


def format_of(start: bytes) -> str | None:
    """Name the still-image format of a file that starts so, if plait opens it."""
    return next((name for name, magic in _FORMATS.items() if re.match(magic, start, re.DOTALL)), None)


def upright_size(file: IO[bytes], name: str) -> tuple[int, int]:
    """Return the width and height that `decode` would give, without decoding."""
    with _opened(file, name) as image:
        size = (image.tag_v2[_TIFF_WIDTH], image.tag_v2[_TIFF_HEIGHT]) if image.format == "TIFF" else image.size
        if image.format == "PNG" and not _has_late_exif(file):
            exif = _pillow().Image.Image.getexif(image)  # a PNG's own method decodes it, to look behind the pixels
        else:
            exif = image.getexif()
        return size[::-1] if exif.get(_ORIENTATION) in _TURNED else size


def decode(data: bytes, name: str) -> Any:
    """Return the PIL image as `transformers.image_utils.load_image` does: upright, and in RGB."""
    with _opened(io.BytesIO(data), name) as image:
        return _pillow().ImageOps.exif_transpose(image).convert("RGB")


def as_png(image: Any) -> bytes:
    """Return a file that `decode` turns into the pixels that `load_image` gives for this PIL image."""
    _require_size(image.size, "the PIL image")
    with _explained("the PIL image"):
        upright, file = _pillow().ImageOps.exif_transpose(image).convert("RGB"), io.BytesIO()
        upright.info = {}  # so that equal pixels give equal bytes
        upright.save(file, "PNG", compress_level=1)
    return file.getvalue()


def blank_image(size: tuple[int, int]) -> Any:
    return _pillow().Image.new("RGB", size, "grey")


def video_or_audio(what: str) -> Fault:
    problem = f"{what} is video or audio, and plait reads only still images"
    return Fault("video or audio", None, problem, "Pass a video's frames as images, or features to plait.Array")


@contextmanager
def _opened(file: IO[bytes], name: str) -> Iterator[Any]:
    """Open the file with the one decoder that its start calls for. Some of Pillow's others run outside programs."""
    start = file.read(16)
    if (kind := format_of(start)) is None:
        if _VIDEO_OR_AUDIO.match(start):
            raise video_or_audio(name)
        if start.startswith(b"version https://"):
            raise Fault("unreadable image", None, f"{name} is a Git LFS pointer, not the image", "Run git lfs pull")
        problem = f"{name} is in none of the formats {', '.join(_FORMATS)}"
        raise Fault("unreadable image", None, problem, f"Convert it, {_SKIP}")
    file.seek(0)
    with _explained(name):
        image = _pillow().Image.open(file, formats=[kind])
        _require_size(image.size, name)
        yield image


@contextmanager
def _explained(name: str) -> Iterator[None]:
    library = _pillow()
    try:
        yield
    except (library.Image.DecompressionBombError, library.Image.DecompressionBombWarning):
        raise _too_large(name) from None
    except (Fault, MemoryError):
        raise
    except Exception as error:  # Pillow raises errors of many types for a damaged file
        why = "its header is damaged" if isinstance(error, library.UnidentifiedImageError) else error
        raise Fault("unreadable image", None, f"{name} cannot be decoded ({why})", "Replace or remove it") from error


def _require_size(size: tuple[int, int], name: str) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise _too_large(name)


def _too_large(name: str) -> Fault:
    return Fault("image too large", None, f"{name} has over {MAX_PIXELS:,} pixels", f"Scale it down, {_SKIP}")


def _has_late_exif(file: IO[bytes]) -> bool:
    """Tell whether a PNG has EXIF data behind its pixels, by hopping from chunk to chunk."""
    position, is_late = 8, False
    while file.seek(position) and len(head := file.read(32)) >= 8:
        length, kind = struct.unpack_from(">I4s", head)
        if is_late and (kind == b"eXIf" or (kind in _PNG_TEXT_CHUNKS and head[8:].startswith(_PNG_EXIF_KEYWORDS))):
            return True
        position, is_late = position + length + 12, is_late or kind == b"IDAT"
    return False


def _pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError as error:
        raise SpecError("Images need pillow. Install it with: pip install pillow") from error
    return PIL
