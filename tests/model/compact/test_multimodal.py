"""Multimodal classes, with text alone and with images, and Gemma 4's kept logits."""

import copy

import pytest

torch = pytest.importorskip("torch")

import transformers
from architectures import as_padded, assert_equal, batch_for, build, outcome, random_rows, twins, without_labels
from tiny_models import loss_and_gradients

import plait
from plait import ops

pytestmark = pytest.mark.newest

IMAGE = 110
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = SIZES | {"image_size": 8, "patch_size": 4}
FUSED = {
    "gemma3": ("gemma3_text", {}, {"vision_config": PATCHES, "mm_tokens_per_image": 4, "image_token_index": IMAGE}),
    "gemma4": ("gemma4_text", GEMMA_4, {"vision_config": None, "audio_config": None}),
    "llava": (
        "llama",
        {},
        {"vision_config": PATCHES | {"model_type": "clip_vision_model"}, "image_token_index": IMAGE},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {"layer_types": ["linear_attention", "full_attention"]},
        {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}},
    ),
}


def fused_twins(kind):
    text_kind, text_options, options = FUSED[kind]
    text = build(text_kind, **text_options).config.to_dict()
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(kind, text_config=text, **options)
    ).eval()
    return plait.compact(copy.deepcopy(model)), model


@pytest.mark.parametrize("kind", FUSED)
def test_text_alone_shares_its_prefixes(kind):
    compact, plain = fused_twins(kind)
    batch = batch_for(plain, longest=60)
    types = {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids", "qwen3_5": "mm_token_type_ids"}.get(kind)
    for each in (batch, batch | ({types: batch["input_ids"] * 0} if types else {})):
        assert_equal(outcome(compact, each), outcome(plain, each), tolerance=2e-3)
    savings = plait.savings(compact)
    assert not savings.unchanged
    assert savings.computed < 2 * batch["attention_mask"].sum()
    at_labels = [loss_and_gradients(model, ops.label_log_probs(model, batch).sum()) for model in (compact, plain)]
    assert_equal(*at_labels, tolerance=2e-3)


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_equal_placeholders_of_other_images_are_not_shared(kind):
    compact, plain = fused_twins(kind)
    batch = as_padded([[5, *[IMAGE] * 4, 6, 7, 8, 9, 10, 11, 12], [5, *[IMAGE] * 4, 6]])
    batch["pixel_values"] = torch.randn(2, 3, 8, 8)
    if kind == "gemma3":
        batch["token_type_ids"] = (batch["input_ids"] == IMAGE).long()
    assert_equal(outcome(compact, batch), outcome(plain, batch))


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", "qwen3_5"])
def test_a_pack_is_kept_apart_or_refused(kind):
    compact, plain = fused_twins(kind)
    rows = random_rows(longest=20)
    pack = plait.Spec({"text": plait.Tokens("ids", layout="packed")}).collate([{"ids": row} for row in rows]).main
    torch.testing.assert_close(compact(**pack).logits[0], outcome(plain, as_padded(rows))["logits"], atol=1e-3, rtol=0)
    with pytest.raises(plait.Error, match="would let its sequences read each other"):
        compact(**{**pack, "use_cache": True})
    with pytest.raises(plait.Error, match="would let its sequences read each other"):
        compact(**pack, attention_mask=torch.ones_like(pack["input_ids"]), output_attentions=True)


@pytest.mark.parametrize("kept", [1, 100, torch.tensor([0, 2])])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_gemma_4_keeps_the_logits_of_the_same_columns(kept, implementation):
    compact, plain = twins("gemma4_text", attn_implementation=implementation, **GEMMA_4)
    batch = without_labels(batch_for(plain))
    real = batch["attention_mask"][:, slice(-kept, None) if isinstance(kept, int) else kept].bool()
    actual, expected = (model(**batch, logits_to_keep=kept).logits[real] for model in (compact, plain))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert not plait.savings(compact).unchanged
