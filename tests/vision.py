"""Processors and tiny random models of several families that see images, and pictures to show them.

SmolVLM's processor is the real one. The others are built from transformers' classes, around SmolLM2's tokenizer.
"""

import io
from functools import cache

import numpy as np
import pytest
import transformers
from support import SMOL

Image = pytest.importorskip("PIL.Image")

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ("smolvlm", "qwen2_5_vl", "qwen3_vl", "llava", "llava_next", "internvl", "gemma3", "mistral3")

_ORIENTATION = 0x0112
_TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def picture(width, height, seed=0):
    """Draw coloured blocks, which differ by the seed and look different once rotated."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def png(width, height, seed=0):
    picture(width, height, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def jpeg(width, height, seed=0, orientation=1):
    """The size is that of the stored pixels. With an EXIF `orientation` of 5 to 8, a viewer swaps the two."""
    exif = Image.Exif()
    exif[_ORIENTATION] = orientation
    picture(width, height, seed).save(file := io.BytesIO(), "JPEG", exif=exif)
    return file.getvalue()


def chat(*seeds, answer="Blocks."):
    """A record with a picture for each seed. Their sizes differ too."""
    question = "<image>" * len(seeds) + "What?"
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": messages, "images": [png(40 + 20 * seed, 40, seed) for seed in seeds]}


@cache
def processor(family):
    """Shared between tests, so copy it before you change it. SmolVLM's has small tiles here, to be quick."""
    return _PROCESSORS[family]()


def model(family, **text_options):
    """Return a new model with two layers and seeded weights, which takes what `processor(family)` gives."""
    import torch

    own = processor(family)
    text = _TEXT | {"num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.2, "vocab_size": len(own.tokenizer)}
    text |= {"pad_token_id": own.tokenizer.pad_token_id, "bos_token_id": 1, "eos_token_id": 2} | text_options
    torch.manual_seed(0)
    built = transformers.AutoModelForImageTextToText.from_config(_CONFIGS[family](own, text))
    for name, weight in built.named_parameters():
        if "mm_input_projection" in name:  # Gemma's starts as zeros, which would hide the image
            torch.nn.init.normal_(weight, std=0.2)
    return built.eval()


def _template(image, *, images_first=False, start=""):
    """ChatML, in which `image` stands for an image. LLaVA's own template puts a message's images before its text."""
    parts = "message.content | sort(attribute='type')" if images_first else "message.content"
    return (
        start + "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in " + parts + " %}"
        "{% if part.type == 'image' %}{{ '" + image + "' }}{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


def _tokenizer(tokens, **options):
    return transformers.AutoTokenizer.from_pretrained(SMOL, extra_special_tokens=tokens, **options)


def without_video(kind, **arguments):
    """Video processors need torchvision, so the class gets None for one, and does not check its arguments."""
    built = kind.__new__(kind)
    built.check_argument_for_proper_class = lambda name, argument: None
    built.__init__(**arguments)
    del built.check_argument_for_proper_class
    return built


def _smolvlm():
    built = transformers.AutoProcessor.from_pretrained(
        SMOLVLM, size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    built.image_seq_len = 4
    return built


def _qwen(kind, patch_size):
    size = {"shortest_edge": 4 * (2 * patch_size) ** 2, "longest_edge": 24 * (2 * patch_size) ** 2}
    images = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=patch_size)
    tokenizer = _tokenizer(_QWEN_TOKENS)
    return without_video(kind, image_processor=images, tokenizer=tokenizer, chat_template=_template(_QWEN_IMAGE))


def _llava(kind, images):
    return kind(
        images,
        _tokenizer({"image_token": "<image>"}, bos_token="<s>", add_bos_token=True),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<image>\n", images_first=True),
    )


def _internvl():
    tokens = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    return without_video(
        transformers.InternVLProcessor,
        image_processor=transformers.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32}, max_patches=6),
        tokenizer=_tokenizer(tokens | {"video_token": "<video>"}),
        image_seq_length=4,
        chat_template=_template("<IMG_CONTEXT>\n"),
    )


def _gemma3():
    tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    return transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        _tokenizer(tokens, bos_token="<bos>", add_bos_token=True),
        chat_template=_template("<start_of_image>", start="{{ bos_token }}").replace(".text", ".text | trim"),
        image_seq_length=4,
    )


def _mistral3():
    """Pixtral's own processor needs torchvision. LightOnOCR's has the same image processor, and fits the same model."""
    return transformers.LightOnOcrProcessor(
        transformers.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=16),
        _tokenizer({"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"}),
        patch_size=8,
        spatial_merge_size=2,
        chat_template=_template("[IMG]"),
    )


_CLIP_SIZES = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
_PINPOINTS = [[16, 32], [32, 16], [32, 32], [48, 16], [16, 48]]
_PROCESSORS = {
    "smolvlm": _smolvlm,
    "qwen2_5_vl": lambda: _qwen(transformers.Qwen2_5_VLProcessor, 7),
    "qwen3_vl": lambda: _qwen(transformers.Qwen3VLProcessor, 8),
    "llava": lambda: _llava(transformers.LlavaProcessor, transformers.LlavaImageProcessorPil(**_CLIP_SIZES)),
    "llava_next": lambda: _llava(
        transformers.LlavaNextProcessor,
        transformers.LlavaNextImageProcessorPil(**_CLIP_SIZES, image_grid_pinpoints=_PINPOINTS),
    ),
    "internvl": _internvl,
    "gemma3": _gemma3,
    "mistral3": _mistral3,
}


def _qwen_config(kind, own, text, tower):
    ids = {f"{name}_id": own.tokenizer.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    tower |= {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    tower |= {"patch_size": own.image_processor.patch_size}
    return kind(text_config={"rope_parameters": rope} | text, vision_config=tower, **ids)


def _llava_config(kind, own, text, **options):
    tower = transformers.CLIPVisionConfig(**_TOWER, image_size=16, patch_size=8)
    text = transformers.LlamaConfig(**text)
    return kind(text_config=text, vision_config=tower, image_token_index=own.image_token_id, **options)


_CONFIGS = {
    "smolvlm": lambda own, text: transformers.Idefics3Config(
        text_config=transformers.LlamaConfig(**text),
        vision_config=_TOWER | {"image_size": 32, "patch_size": 8},
        image_token_id=own.image_token_id,
        pad_token_id=own.tokenizer.pad_token_id,
        scale_factor=2,
    ),
    "qwen2_5_vl": lambda own, text: _qwen_config(
        transformers.Qwen2_5_VLConfig, own, text, {"fullatt_block_indexes": [1], "window_size": 28}
    ),
    "qwen3_vl": lambda own, text: _qwen_config(
        transformers.Qwen3VLConfig, own, text, {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    ),
    "llava": lambda own, text: _llava_config(transformers.LlavaConfig, own, text),
    "llava_next": lambda own, text: _llava_config(
        transformers.LlavaNextConfig, own, text, image_grid_pinpoints=_PINPOINTS
    ),
    "internvl": lambda own, text: transformers.InternVLConfig(
        text_config=transformers.Qwen2Config(**text),
        vision_config=_TOWER | {"image_size": [32, 32], "patch_size": [8, 8]},
        image_token_id=own.image_token_id,
        image_seq_length=4,
    ),
    "gemma3": lambda own, text: transformers.Gemma3Config(
        text_config={"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]} | text,
        vision_config=_TOWER | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=own.tokenizer.boi_token_id,
        eoi_token_index=own.tokenizer.eoi_token_id,
        image_token_index=own.tokenizer.image_token_id,
    ),
    "mistral3": lambda own, text: transformers.Mistral3Config(
        text_config=transformers.MistralConfig(**{"sliding_window": None} | text),
        vision_config=transformers.PixtralVisionConfig(**_TOWER, image_size=64, patch_size=8),
        image_token_index=own.image_token_id,
    ),
}
