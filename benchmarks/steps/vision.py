"""A model that sees images: preference pairs about one picture."""

import copy

import numpy as np
import PIL.Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from steps.language import trls_dpo
from steps.ways import compacted, load

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
OTHER_ANSWER = [{"role": "assistant", "content": "It shows some colours, which may be those of a flag or a carpet."}]
PAIR = {
    "prompt": [{"role": "user", "content": "What does this picture show? Answer in one sentence."}],
    "chosen": [{"role": "assistant", "content": "It shows a grid of squares in many colours, with no text on it."}],
    "rejected": [{"role": "assistant", "content": "It shows a small dog that sleeps on a sofa beside a window."}],
}


def preference(_data, count):
    """All weights are trained, and every way also runs the reference model. To be quick, the picture is one tile."""
    processor = AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    colours = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    pair = PAIR | {"images": [PIL.Image.fromarray(colours).resize((640, 480), PIL.Image.Resampling.NEAREST)]}

    pairs = [pair, pair | {"rejected": OTHER_ANSWER}][:count]
    model = load(AutoModelForImageTextToText, SMOLVLM)
    return {
        "TRL": trls_dpo(copy.deepcopy(model), copy.deepcopy(model), pairs, processor),
        "TRL with compact": trls_dpo(compacted(model), compacted(model), pairs, processor),
    }
