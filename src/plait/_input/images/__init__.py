"""From a value of a record to an image that is not decoded yet, into a store's arrays, and on to its pixels.

A node sets `reads_images = True`. Its records then know which files they may read, bytes and PIL images reach it from
every kind of source, and a store's key covers the files that the records name. In its `encode`:

    for item, value in enumerate(items.column("image")):
        try:
            image = read_image(value, items.access(item, "image"))  # image.width, image.height, image.key
        except Fault as fault:
            items.fail(item, fault.in_field("image"))
    arrays |= image_arrays(f"{self.path}.images", rows)  # a list of images for each stored row

It lists that name in its `token_arrays`, so that joining stores copies no image. In its `lay_out`:

    pixels = [image.load() for row in images_in(batch.arrays, f"{self.path}.images", stored_rows) for image in row]

`load` raises a `Fault` if the file has changed or cannot be decoded. A node lets that pass, or raises a `Fault` of its
own, and the assembler finds the record and names it.

    values    The forms in which records hold images. Bytes and PIL images may arrive as {"base64": "..."}.
    stored    `StoredImage`, and its bytes in a store.
    decoding  All that runs Pillow, which is imported only there, on first use.
    fetching  Downloads, where the user allows them.
"""

from plait._input.images.decoding import blank_image
from plait._input.images.stored import StoredImage, first_image_keys, image_arrays, images_in
from plait._input.images.values import as_json, is_pil_image, read_image

__all__ = [
    "StoredImage",
    "as_json",
    "blank_image",
    "first_image_keys",
    "image_arrays",
    "images_in",
    "is_pil_image",
    "read_image",
]
