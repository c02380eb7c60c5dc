"""Compacted models on the processors' own batches with images, against the plain call."""

import copy
import pickle
from functools import cache

import pytest

torch = pytest.importorskip("torch")

import transformers
import vision
from architectures import assert_equal, outcome, relative_difference
from tiny_models import loss_and_gradients
from torch.nn.functional import pad

import plait
from plait import ops

pytestmark = pytest.mark.newest

OWL, FOX, ELK = vision.picture(70, 40), vision.picture(70, 40, seed=1), vision.picture(40, 90, seed=2)
PAIRS = [([OWL], "An owl."), ([FOX], "An owl."), ([ELK], "An elk."), ([OWL], "No idea at all."), ([ELK], "A bird.")]
MIXED = [([OWL, FOX], "Two."), ([], "None."), ([OWL, ELK], "Two."), ([FOX], "One."), ([OWL, FOX], "Both of them.")]


def padded(family, rows, side="right"):
    """Return the processor's batch for (images, answer) rows. Each row's last four tokens are learnt."""
    own = vision.processor(family)
    chats = [
        [
            {
                "role": "user",
                "content": [*({"type": "image"} for _ in images), {"type": "text", "text": "What is it?"}],
            },
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]
        for images, answer in rows
    ]
    images = [images for images, _ in rows if images or family in ("smolvlm", "gemma3")]
    texts = own.apply_chat_template(chats)
    batch = dict(own(text=texts, images=images, padding=True, padding_side=side, return_tensors="pt"))
    mask = batch["attention_mask"]
    return batch | {"labels": batch["input_ids"].where((mask.flip(1).cumsum(1).flip(1) <= 4) & (mask == 1), -100)}


def packed(batch):
    real = batch["attention_mask"].bool()
    pack = {name: each[real][None] if each.shape == real.shape else each for name, each in batch.items()}
    del pack["attention_mask"]
    bounds = pad(real.sum(1).cumsum(0), (1, 0)).int()
    return pack | {"position_ids": (real.cumsum(1) - 1)[real][None], "cu_seq_lens_q": bounds, "use_cache": False}


def pack_outcome(model, pack):
    output = model(**pack)
    return loss_and_gradients(model, output.loss) | {"logits": output.logits[0].detach()}


@cache
def _plain(family):
    return vision.model(family)


def twins(family, change=None, **options):
    plain = copy.deepcopy(_plain(family))
    if change:
        with torch.no_grad():
            change(plain)
    return plait.compact(copy.deepcopy(plain), **options), plain


def distinct_prefixes(family, rows):
    """Count the tokens that differ in what leads to them, where a placeholder stands for its image."""
    placeholder, prefixes = _plain(family).config.image_token_id, set()
    for images, answer in rows:
        ids = padded(family, [(images, answer)])["input_ids"][0].tolist() if images else None
        if ids is None:
            batch = padded(family, [([], answer), ([OWL], "")])
            ids = batch["input_ids"][0][batch["attention_mask"][0] == 1].tolist()
        counts = [int((padded(family, [([image], "")])["input_ids"] == placeholder).sum()) for image in images]
        owners = iter(id(image) for image, count in zip(images, counts, strict=True) for _ in range(count))
        tokens = [next(owners) if token == placeholder else token for token in ids]
        prefixes.update(tuple(tokens[: end + 1]) for end in range(len(tokens)))
    return len(prefixes)


@pytest.mark.parametrize("rows", [PAIRS, MIXED], ids=["pairs", "mixed"])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_each_image_and_each_prefix_is_computed_once(family, rows):
    compact, plain = twins(family)
    batch = padded(family, rows)
    expected = outcome(plain, batch)
    assert_equal(outcome(compact, batch), expected, tolerance=1e-3)
    savings = plait.savings(compact)
    assert not savings.unchanged
    assert savings.computed == distinct_prefixes(family, rows)
    assert 3 <= savings.computed_images < savings.images
    assert f"computed {savings.computed_images} of {savings.images} images" in str(savings)

    assert_equal(pack_outcome(compact, packed(batch)), expected, tolerance=1e-3)
    assert plait.savings(compact).computed == 2 * savings.computed


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma3"])
def test_left_padding_checkpointing_eager_attention_and_logits_at_the_labels(family):
    def change(model):
        model.set_attn_implementation("eager")
        model.train().gradient_checkpointing_enable()

    compact, plain = twins(family, change)
    batch = padded(family, MIXED, side="left")
    expected = loss_and_gradients(plain, plain(**batch).loss)
    for model in (compact, plain):
        loss = -ops.label_log_probs(model, batch).sum() / (batch["labels"] != -100).sum()
        assert_equal(loss_and_gradients(model, loss), expected, tolerance=1e-3)
    assert not plait.savings(compact).unchanged


def test_an_adapter_on_the_tower_and_the_text_may_come_after_compact_and_pickling():
    peft = pytest.importorskip("peft")
    compact, plain = twins("smolvlm")
    batch = padded("smolvlm", PAIRS)
    compact(**batch)
    outcomes = []
    for model in (compact := pickle.loads(pickle.dumps(compact)), plain):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        outcomes.append(outcome(adapted.train(), batch))
    assert_equal(*outcomes, tolerance=1e-3)
    assert plait.savings(compact).computed == 2 * distinct_prefixes("smolvlm", PAIRS)


def test_a_tower_with_flash_attention_never_gets_a_packs_bounds():
    def attention(module, query, key, value, mask, **options):
        assert "cu_seq_lens_q" not in options
        return torch.nn.functional.scaled_dot_product_attention(query, key, value).transpose(1, 2), None

    transformers.AttentionInterface.register("flash_in_a_tower", attention)
    compact, plain = twins("llava")
    batch = padded("llava", PAIRS)
    expected = outcome(plain, batch)
    for model in (compact, plain):
        model.model.vision_tower.config._attn_implementation = "flash_in_a_tower"
    assert_equal(pack_outcome(compact, packed(batch)), expected, tolerance=1e-3)
    with pytest.raises(AssertionError):
        plain(**packed(batch))
    with pytest.raises(plait.Error, match="may take the pack's bounds"):
        ops.label_log_probs(plain, packed(batch))


def test_the_tower_gets_only_the_distinct_images():
    compact, _ = twins("llava")
    batch = padded("llava", PAIRS)
    compact(**batch)  # the trial
    with torch.profiler.profile(record_shapes=True) as profile:
        compact(**batch)
    assert [each.input_shapes[0][0] for each in profile.events() if each.name == "aten::conv2d"] == [3]


def test_images_that_differ_in_one_value_or_only_in_its_place_are_not_the_same():
    compact, plain = twins("llava")
    batch = padded("llava", [([OWL], "An owl.")] * 3)
    pixels = batch["pixel_values"]
    pixels[1, 2, 15, 15] = torch.nextafter(pixels[1, 2, 15, 15], torch.tensor(9.0))
    pixels[2] = pixels[2].flip(2)
    assert_equal(outcome(compact, batch), outcome(plain, batch), tolerance=1e-3)
    assert plait.savings(compact).computed_images == 3
    assert plait.savings(compact).computed > 2 * batch["input_ids"].shape[1]


def test_images_with_equal_embeddings_keep_their_own_gradients():
    def change(model):
        model.model.multi_modal_projector.linear_2.weight.zero_()

    compact, plain = twins("llava", change)
    batch = padded("llava", PAIRS)
    assert_equal(outcome(compact, batch), outcome(plain, batch), tolerance=1e-3)


def test_pixels_that_need_gradients_get_their_own():
    gradients = []
    for model in twins("llava"):
        batch = padded("llava", PAIRS)
        pixels = batch["pixel_values"].requires_grad_()
        gradients += torch.autograd.grad(model(**batch).loss, pixels)
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("share", [None, True, False])
def test_dropout_in_the_tower_keeps_copies_apart_unless_sharing_is_forced(share):
    def change(model):
        model.train().model.vision_tower.encoder.layers[0].self_attn.dropout = 0.5

    compact, _ = twins("llava", change, share=share)
    logits = compact(**padded("llava", [([OWL], "An owl.")] * 2)).logits
    assert torch.allclose(logits[0], logits[1]) == bool(share)
    assert ("its dropout is on" in str(plait.savings(compact))) == (share is None)


class _MixingLayer(torch.nn.LayerNorm):
    def forward(self, states):
        return super().forward(states) + 0.02 * states.mean(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tower_whose_images_see_each_other_gets_them_all(dtype):
    def change(model):
        model.model.vision_tower.pre_layrnorm = _MixingLayer(16)
        model.to(dtype)

    compact, plain = twins("llava", change)
    batch = padded("llava", PAIRS)
    assert relative_difference(outcome(compact, batch), outcome(plain, batch)) < (
        1e-4 if dtype == torch.float32 else 0.1
    )
    assert "depend on the others" in str(plait.savings(compact))


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_half_precision_shares_too(family):
    compact, plain = twins(family, lambda model: model.to(torch.bfloat16))
    batch = padded(family, PAIRS)
    assert relative_difference(outcome(compact, batch), outcome(plain, batch)) < 0.1
    assert not plait.savings(compact).unchanged
    assert plait.savings(compact).computed == distinct_prefixes(family, PAIRS)


def test_an_image_sees_itself_across_the_edge_of_a_block_of_queries():
    compact, plain = twins("gemma3")
    batch = padded("gemma3", [([OWL], "An owl."), ([OWL], "A fox.")])
    del batch["labels"]
    lead = 1022 - int(batch["token_type_ids"][0].argmax())
    fills = {"input_ids": 500, "attention_mask": 1, "token_type_ids": 0}
    batch |= {name: pad(batch[name], (lead, 0), value=fill) for name, fill in fills.items()}
    with torch.no_grad():
        actual, expected = (model.model(**batch)[0][batch["attention_mask"] == 1] for model in (compact, plain))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert plait.savings(compact).computed < 1100


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3"])
def test_generation_is_as_before_also_in_a_copy(family):
    compact, plain = twins(family)
    batch = padded(family, PAIRS, side="left")
    compact(**batch)
    del batch["labels"]
    actual, expected = (each.generate(**batch, max_new_tokens=3) for each in (copy.deepcopy(compact), plain))
    assert actual.equal(expected)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_a_pack_that_only_its_positions_mark_is_right_too(family):
    compact, plain = twins(family)
    batch = padded(family, MIXED)
    pack = packed(batch)
    del pack["cu_seq_lens_q"]
    assert_equal(pack_outcome(compact, pack), outcome(plain, batch), tolerance=1e-3)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_plain_model_reads_a_pack_rightly_or_is_refused(family):
    compact, plain = twins(family)
    batch = padded(family, MIXED)
    expected = ops.label_log_probs(plain, batch)[batch["attention_mask"] == 1]
    torch.testing.assert_close(ops.label_log_probs(compact, packed(batch))[0], expected, atol=1e-4, rtol=0)
    if family in ("qwen2_5_vl", "qwen3_vl", "gemma3"):
        with pytest.raises(plait.Error, match=r"cannot take a pack with images.*plait\.compact"):
            ops.label_log_probs(plain, packed(batch))
    else:
        torch.testing.assert_close(ops.label_log_probs(plain, packed(batch))[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_positions_that_would_be_wrong_are_refused(family):
    compact, plain = twins(family)
    batch = padded(family, PAIRS)
    pack = packed(batch)
    with pytest.raises(plait.Error, match="only if it gets no position_ids"):
        ops.label_log_probs(plain, batch | {"position_ids": batch["attention_mask"].cumsum(1) - 1})
    with pytest.raises(plait.Error, match="cannot tell a pack's sequences"):
        ops.label_log_probs(plain, pack | {"position_ids": pack["position_ids"].expand(3, -1, -1)})
    with pytest.raises(plait.Error, match="would let its sequences read each other"):
        compact(**pack | {"use_cache": True})
    with pytest.raises(plait.Error, match="cannot count the positions"):
        compact(**{name: each for name, each in pack.items() if name != "mm_token_type_ids"})
    with pytest.raises(plait.Error, match="unless the whole model is compiled"):
        torch.compile(compact, backend="eager")(**pack)


def test_a_pack_that_would_hide_an_image_from_itself_is_refused():
    pack = packed(padded("gemma3", PAIRS))
    with pytest.raises(plait.Error, match="would let its sequences read each other"):
        twins("gemma3")[0](**pack, output_attentions=True)
    width = pack["input_ids"].shape[1]
    pack["attention_mask"] = torch.full((1, 1, width, width), -1e30).triu(1)
    compact, plain = twins("gemma3")
    for call in (lambda: compact(**pack), lambda: ops.label_log_probs(plain, pack)):
        with pytest.raises(plait.Error, match="the pack's mask takes the place of its own"):
            call()


def test_rows_share_a_prompt_whose_tokens_see_each_other_only_if_all_of_it_is_equal():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"model_type": "gemma", "num_key_value_heads": 1, "head_dim": 8, "use_bidirectional_attention": False}
    config = transformers.PaliGemmaConfig(
        text_config=sizes | text | {"vocab_size": 100, "initializer_range": 0.3},
        vision_config=sizes | {"image_size": 8, "patch_size": 4, "vision_use_head": False},
        image_token_index=99,
        projection_dim=16,
    )
    plain = transformers.PaliGemmaForConditionalGeneration(config).eval()
    compact = plait.compact(copy.deepcopy(plain))
    ids = torch.tensor([[99] * 4 + row for row in ([5, 6, 7, 8], [5, 6, 7, 9], [5, 4, 7, 8])])
    in_answer = (torch.arange(8) >= 6).expand(3, -1)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.where(in_answer, -100)}
    batch |= {"token_type_ids": in_answer.long(), "pixel_values": torch.randn(1, 3, 8, 8).repeat(3, 1, 1, 1)}
    assert_equal(outcome(compact, batch), outcome(plain, batch), tolerance=1e-3)
    assert plait.savings(compact).computed == 8 + 1 + 8


def test_a_model_that_attends_to_its_images_goes_through_unchanged_and_takes_no_pack():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    text = sizes | {"num_attention_heads": 2, "num_key_value_heads": 1, "cross_attention_layers": [1]}
    tower = sizes | {"attention_heads": 2, "num_global_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.MllamaConfig(
        text_config=text | {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=tower | {"intermediate_layers_indices": [0], "vision_output_dim": 32},
        image_token_index=99,
    )
    plain = transformers.MllamaForConditionalGeneration(config).eval()
    for name, weight in plain.named_parameters():
        if name.endswith("_gate"):
            torch.nn.init.ones_(weight)
    compact = plait.compact(copy.deepcopy(plain))
    ids = torch.tensor([[99, 5, 6, 7, 8], [99, 5, 6, 7, 9], [99, 5, 6, 7, 8]])
    batch = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": ids.where(ids != 99, -100),
        "pixel_values": torch.randn(2, 1, 4, 3, 8, 8)[[0, 0, 1]],
        "aspect_ratio_ids": torch.full((3, 1), 6),
        "aspect_ratio_mask": torch.ones(3, 1, 4, dtype=torch.int64),
        "cross_attention_mask": torch.ones(3, 5, 1, 4, dtype=torch.int64),
    }
    assert_equal(outcome(compact, batch), outcome(plain, batch), tolerance=1e-3)
    savings = plait.savings(compact)
    assert savings.computed_images == 2
    assert "cross_attention" in str(savings.unchanged)
    with pytest.raises(plait.Error, match="does not read its images as tokens"):
        compact(**packed(batch))


def test_operations_that_move_rows_refuse_images_even_if_there_are_as_many_as_rows():
    stream = padded("llava", [([OWL, FOX], "Two."), ([], "None.")])
    sizes = torch.ones(2, dtype=torch.int64)
    operations = [
        lambda: ops.apply(lambda **bucket: bucket["input_ids"], stream),
        lambda: ops.regroup(stream, {"sizes": sizes}),
        lambda: ops.prepend(torch.zeros(2, 4), sizes, torch.zeros(*stream["input_ids"].shape, 4), stream),
        lambda: ops.choice_scores(_plain("llava"), stream, {}),
    ]
    for operation in operations:
        with pytest.raises(plait.Error, match="which of the stream's images belong to which row"):
            operation()


def test_a_model_that_would_pass_over_the_images_is_refused():
    text_only = transformers.LlamaForCausalLM(_plain("llava").config.text_config)
    with pytest.raises(plait.Error, match="reads no images"):
        ops.label_log_probs(text_only, padded("llava", PAIRS))
