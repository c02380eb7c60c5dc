"""A processor that is built from its settings does what the user's own does."""

import json

import numpy as np
import pytest
import transformers
from vision import FAMILIES, picture, processor

import plait
from plait._encoding.processors import (
    build_image_processor,
    build_processor,
    image_processor_settings,
    processor_settings,
)
from plait._encoding.text.tokenizer import Tokenizer

pytestmark = pytest.mark.newest


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rebuilt_processor_gives_the_same_ids_and_pixels(family):
    original = processor(family)
    rebuilt = build_processor(json.loads(json.dumps(processor_settings(original))), Tokenizer.of(original.tokenizer))
    content = [{"type": "image"}, {"type": "text", "text": "Compare."}, {"type": "image"}]
    text = original.apply_chat_template([{"role": "user", "content": content}])
    images = [[picture(70, 40), picture(33, 90, seed=1)]]
    expected, found = (each(text=[text], images=images, return_tensors="np") for each in (original, rebuilt))
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_array_equal(found[key], expected[key])


def test_a_processor_with_code_of_its_own_is_refused():
    class Mine(transformers.CLIPImageProcessorPil):
        pass

    with pytest.raises(plait.SpecError, match="Mine is not one of transformers' own classes"):
        image_processor_settings(Mine())


@pytest.mark.parametrize("name", ["pipeline", "AutoProcessor", "GoneImageProcessor"])
def test_settings_name_only_image_processors(name):
    with pytest.raises(plait.SpecError, match="lacks here"):
        build_image_processor({"class": name, "options": {}})
