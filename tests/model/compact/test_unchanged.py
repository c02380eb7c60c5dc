"""Calls that go through unchanged: no pack leaks, and training that gains nothing is told so."""

import warnings

import pytest

torch = pytest.importorskip("torch")

import transformers
from architectures import batch_for, build, twins

import plait

ROWS = [[5, 6, 7], [9, 8, 7, 6]]


def plaits_pack():
    return dict(plait.Spec({"text": plait.Tokens("ids", layout="packed")}).collate([{"ids": row} for row in ROWS]).main)


def transformers_pack(**options):
    pack = transformers.DataCollatorWithFlattening(**options)([{"input_ids": row} for row in ROWS])
    return {key: value for key, value in pack.items() if key != "labels"}


def hooked(model):
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model


def assert_apart(model, pack, plain, **options):
    alone = torch.cat([plain(torch.tensor([row]), **options).logits[0] for row in ROWS])
    torch.testing.assert_close(model(**pack, **options).logits[0], alone, atol=1e-4, rtol=0)


@pytest.mark.newest
@pytest.mark.parametrize("way", [hooked, lambda model: torch.compile(model, backend="eager"), lambda model: model])
@pytest.mark.parametrize("with_bounds", [False, True])
def test_another_collators_pack_stays_apart(way, with_bounds):
    compact, plain = twins("llama")
    assert_apart(way(compact), transformers_pack(return_flash_attn_kwargs=with_bounds), plain)


@pytest.mark.newest
def test_a_pack_stays_apart_under_a_mask_of_ones_or_without_causality():
    compact, plain = twins("llama")
    assert_apart(compact, plaits_pack() | {"attention_mask": torch.ones(1, 7)}, plain)
    assert_apart(compact, plaits_pack(), plain, is_causal=False)


@pytest.mark.newest
@pytest.mark.parametrize(
    "change",
    [
        {"use_cache": True},
        {"position_ids": None},
        {"position_ids": torch.arange(7)[None]},
        {"position_ids": torch.tensor([0, 1, 2, 0, 1, 2, 3]).expand(3, 1, 7)},
        {"attention_mask": torch.ones(1, 7)},
        {"use_cache": True, "cu_seq_lens_q": None, "seq_idx": None},
    ],
)
def test_a_pack_that_the_plain_call_would_misread_is_refused(change):
    with pytest.raises(plait.Error, match="would let its sequences read each other"):
        hooked(twins("llama")[0])(**plaits_pack() | change)


@pytest.mark.newest
def test_flash_attention_does_not_excuse_a_recurrent_layers_leak():
    import flash

    with flash.flash_attention(torch.device("cpu")):
        llama = hooked(plait.compact(flash.use_flash(build("llama").bfloat16())))
        assert llama(**plaits_pack() | {"use_cache": True}).logits.shape[1] == 7
        with pytest.raises(plait.Error, match="would let its sequences read each other"):
            llama(**plaits_pack() | {"max_length_q": None, "position_ids": None})
        hybrid = flash.use_flash(build("lfm2", layer_types=["conv", "full_attention"]).bfloat16())
        with pytest.raises(plait.Error, match="would let its sequences read each other"):
            hooked(plait.compact(hybrid))(**plaits_pack())


@pytest.mark.newest
def test_a_pack_under_virtual_tokens_is_refused():
    import peft

    model = peft.get_peft_model(build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(plait.Error, match="would let its sequences read each other"):
        plait.compact(model)(**plaits_pack())


def test_a_hook_on_all_modules_sees_the_batchs_own_shape():
    model, shapes = twins("llama")[0], set()

    def note(module, args, _output):
        if module is model.model.norm:
            shapes.add(args[0].shape[:2])

    with torch.nn.modules.module.register_module_forward_hook(note):
        model(**batch_for(model))
    assert shapes == {batch_for(model)["input_ids"].shape}


@pytest.mark.newest
def test_torch_func_gets_the_plain_call():
    def gradient(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, kwargs=batch_for(model)).loss

        return torch.func.grad(loss)({"model.norm.weight": model.model.norm.weight})

    torch.testing.assert_close(*map(gradient, twins("llama")))


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if "compact" in str(each.message)]


@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_training_that_keeps_going_through_unchanged_warns_once_with_the_reason(kind, head):
    model = plait.compact(build(kind, head)).train()
    batch = batch_for(model, longest=8)
    [message] = warnings_of(lambda: [model(**batch, use_cache=True) for _ in range(12)])
    assert "since a cache was passed or asked for" in message


def test_generating_and_an_odd_training_call_do_not_warn():
    model = plait.compact(build("llama"))
    batch = batch_for(model, longest=8)
    assert not warnings_of(lambda: model.generate(batch["input_ids"], max_new_tokens=9, min_new_tokens=9))
    assert not warnings_of(lambda: [model(**batch, use_cache=step % 2 == 0) for step in range(12)])
