"""The images of a record, each with a thumbnail."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable

from plait._core.errors import Fault
from plait._input.images import StoredImage
from plait._report.contents import ImageView
from plait._report.scopes import Scope, name_of
from plait._report.wording import first_few

_THUMBNAIL = (240, 240)  # shown at half this size, to be sharp on dense screens


def named_images(scopes: Iterable[Scope]) -> list[tuple[str, StoredImage]]:
    """List the images of one record's scopes. One that several rows or streams share is listed once, for them all."""
    found: dict[StoredImage, dict[str, None]] = {}
    for scope in scopes:
        for node in scope.nodes:
            for index, images in enumerate(node.images(scope.arrays, scope.rows_of(node))):
                for image in images:
                    name = f"{name_of(node)} {scope.row_label(index)}" if scope.group else name_of(node)
                    found.setdefault(image, {})[name] = None
    return [(first_few(list(names), 3), image) for image, names in found.items()]


def image_view(name: str, image: StoredImage) -> ImageView:
    thumbnail = problem = None
    try:
        pixels = image.load()
    except Fault as fault:
        problem = f"{fault.problem}. {fault.cure}"
    else:
        pixels.thumbnail(_THUMBNAIL)
        pixels.info = {}  # a comment in the file is no part of the picture
        pixels.save(file := io.BytesIO(), "JPEG", quality=80)
        thumbnail = base64.b64encode(file.getvalue()).decode()
    return ImageView(name, image.width, image.height, image.file_size, image.path, thumbnail, problem)
