"""An image field with a small processor, and the pixels that it must give."""

import io
from functools import cache

import numpy as np
import pytest
import transformers
from transformers.image_utils import load_image

import plait

Image = pytest.importorskip("PIL.Image")


@cache
def clip():
    return transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})


def image_spec():
    return plait.Spec({"image": plait.Image("image", clip())})


def opened(file):
    """Load the bytes of a file, or a PIL image, as transformers does."""
    return load_image(Image.open(io.BytesIO(file)) if isinstance(file, bytes) else file)


def expected(*files):
    return clip()(list(map(opened, files)), return_tensors="np")["pixel_values"]


def pixels(data, **options):
    """Return all the pixels of a dataset, in order."""
    loader = plait.Loader(data, batch_size=3, shuffle=False, return_tensors="np", **options)
    return np.concatenate([batch["pixel_values"] for batch in loader])


def assert_pixels(data, *files, **options):
    np.testing.assert_array_equal(pixels(data, **options), expected(*files))
