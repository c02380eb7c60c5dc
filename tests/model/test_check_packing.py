"""`check_packing` tells whether a model keeps a pack's sequences apart, and names the layout that works."""

import copy
import random
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import transformers
from support import GPT2, ROBERTA, tokenizer
from tiny_models import tiny

import plait
from plait import Packed, Spec, Tokens

pytestmark = pytest.mark.newest  # the models of transformers 4.46 take no packs


def token_records():
    rng = random.Random(0)
    return [{"input_ids": [rng.randrange(5, 100) for _ in range(length)]} for length in (9, 3, 20, 2, 12)]


def token_spec(**options):
    return Spec({"lm": Tokens("input_ids", pad_id=1, **options)}, main="lm")


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_it_passes_models_that_keep_sequences_apart(kind):
    check = plait.check_packing(tiny(kind), token_spec(layout="packed"))
    assert check
    assert "packs safely" in str(check)


@pytest.mark.parametrize(
    ("kind", "cure"),
    [
        ("roberta", "layout='packed' and first_position=2"),
        ("distilbert", "layout=plait.Packed(mask='full')."),
        ("mpnet", "layout=plait.Packed(mask='full') and first_position=2"),
        ("modernbert", "layout=plait.Packed(mask='full', window=4)"),
    ],
)
def test_it_names_the_cure_that_works(kind, cure):
    model = tiny(kind, initializer_range=0.02)
    check = plait.check_packing(model, token_spec(layout="packed"))
    assert not check
    assert cure in str(check)
    assert plait.check_packing(model, token_spec(**check.options), token_records())


@pytest.mark.parametrize("kind", ["deberta-v2", "bloom", "bart", "t5"])
def test_it_sends_models_with_no_cure_to_padding(kind):
    check = plait.check_packing(tiny(kind), token_spec(layout="packed"))
    assert not check
    assert "layout='padded'" in str(check)


def test_it_catches_a_mask_that_lets_a_decoder_look_ahead():
    check = plait.check_packing(tiny("llama"), token_spec(layout=Packed(mask="full")))
    assert (bool(check), check.options) == (False, {"layout": Packed()})


def test_it_allows_for_half_precision_and_still_sees_a_leak():
    assert plait.check_packing(tiny("llama").bfloat16(), token_spec(layout="packed"))
    assert not plait.check_packing(tiny("distilbert").bfloat16(), token_spec(layout="packed"))


def test_it_takes_a_groups_stream_from_records():
    model = tiny("roberta", len(tokenizer(ROBERTA)))
    spec = plait.recipes.retrieval(tokenizer(ROBERTA), layout="packed")
    records = [{"query": "owls", "pos": ["owls hunt at night"], "neg": ["rivers freeze", "quiet boats drift past"]}]
    assert plait.check_packing(model, spec, records, stream="passages.text")
    with pytest.raises(plait.SpecError, match="two sequences"):
        plait.check_packing(model, spec, records, stream="query")
    with pytest.raises(plait.SpecError, match=r"nearest is 'passages\.text'"):
        plait.check_packing(model, spec, stream="passages")


def test_it_refuses_a_head_that_pools_the_whole_row():
    model = transformers.BertForSequenceClassification(tiny("bert").config)
    with pytest.raises(plait.Error, match="base_model"):
        plait.check_packing(model, token_spec(layout="packed"))


def test_it_leaves_the_model_as_it_found_it():
    model = tiny("distilbert").train()
    model.embeddings.eval()
    modes, weights = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())
    randomness = torch.get_rng_state()
    assert plait.check_packing(model, token_spec(layout=Packed(mask="full")))
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), randomness)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_it_sees_a_leak_that_is_smaller_than_half_precisions_rounding():
    torch.manual_seed(0)
    config = transformers.MambaConfig(vocab_size=50257, hidden_size=16, num_hidden_layers=1)
    records = [{"text": f"owls {number} hunt at night by the river. " * 8} for number in range(3)]
    model = transformers.MambaForCausalLM(config).to(torch.bfloat16)
    model.backbone.layers[0].mixer.out_proj.weight.data *= 0.1
    check = plait.check_packing(model, plait.recipes.text(GPT2, layout="packed"), records)
    assert check.options == {"layout": "padded"}
    assert "with its neighbours' tokens" in check.message


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_cure_for_a_model_in_half_precision_is_a_mask_in_its_type(dtype, workers):
    config = transformers.DistilBertConfig(dim=16, hidden_dim=32, n_layers=1, n_heads=2, attn_implementation="eager")
    model = transformers.DistilBertModel(config).to(getattr(torch, dtype)).eval()
    check = plait.check_packing(model, token_spec(layout="packed"))
    assert check.options == {"layout": Packed(mask="full", mask_dtype=dtype)}
    [batch] = plait.Loader(
        plait.prepare(token_records(), token_spec(**check.options)), batch_size=9, num_workers=workers
    )
    assert batch["attention_mask"].unique().tolist() == [torch.finfo(model.dtype).min, 0]
    assert model(**batch).last_hidden_state.dtype == batch["attention_mask"].dtype


def test_it_tries_no_mask_under_flash_attention():
    class Leaky(torch.nn.Embedding):
        config = SimpleNamespace(_attn_implementation="flash_attention_2")

        def forward(self, input_ids, attention_mask=None, **_):
            dimensions.add(2 if attention_mask is None else attention_mask.ndim)
            return super().forward(input_ids).cumsum(1)

    dimensions = set()
    for layout in ("packed", Packed(mask="causal")):
        assert plait.check_packing(Leaky(100, 4), token_spec(layout=layout)).options == {"layout": "padded"}
    assert dimensions == {2}


def test_in_half_precision_a_mask_must_still_repeat_the_sliding_window():
    model = tiny("modernbert", initializer_range=0.02).to(torch.bfloat16)
    check = plait.check_packing(model, token_spec(layout=Packed(mask="full", mask_dtype="bfloat16")))
    assert not check
    assert check.options == {"layout": Packed(mask="full", window=4, mask_dtype="bfloat16")}
