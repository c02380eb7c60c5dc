"""A compacted model is still an ordinary one, alone and inside other libraries."""

import copy
import pickle
import subprocess
import sys
from importlib.resources import files

import pytest

torch = pytest.importorskip("torch")

import transformers
from architectures import HAS_FLAT_ROUTE, assert_equal, batch_for, build, outcome, without_labels
from support import tokenizer
from tiny_models import loss_and_gradients

import plait

SENTENCES = ["Owls hunt at night, and they sleep through most of the day.", "Why?", "Why?", "Bees dance."]


def small_tokenizer():
    return tokenizer(str(files("plait") / "_sample" / "tokenizer"))


@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("gpt2", "CausalLM"), ("t5", "Seq2SeqLM")])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}])
def test_generate_gives_the_same_tokens(kind, head, options):
    plain = build(kind, head)
    batch = {key: batch_for(plain, left=True)[key][:4] for key in ("input_ids", "attention_mask")}
    models = plait.compact(copy.deepcopy(plain)), plain
    assert torch.equal(*(model.generate(**batch, max_new_tokens=4, **options) for model in models))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_compact_and_has_its_own_weights(clone):
    model, plain = plait.compact(build("llama")), build("llama")
    model(**batch_for(plain))
    copied, before = clone(model), plait.savings(model).tokens
    torch.nn.init.zeros_(model.model.layers[0].self_attn.o_proj.weight)
    assert_equal(outcome(copied, batch_for(plain)), outcome(plain, batch_for(plain)))
    assert (plait.savings(model).tokens, plait.savings(copied).tokens) == (before, 2 * before)


@pytest.mark.newest
def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    model = plait.compact(build("llama"))
    torch.save((model, batch_for(model), model(**batch_for(model)).loss), tmp_path / "model.pt")
    script = "import sys, torch; m, b, loss = torch.load(sys.argv[1], weights_only=False); assert m(**b).loss == loss"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=False).returncode == 0


def test_a_saved_model_is_an_ordinary_one(tmp_path):
    model = plait.compact(build("llama"))
    model(**batch_for(model))
    model.save_pretrained(tmp_path / "compact")
    build("llama").save_pretrained(tmp_path / "plain")
    saved, expected = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("compact", "plain")
    )
    assert saved == expected
    assert list(model.state_dict()) == list(build("llama").state_dict())


def test_compacting_draws_no_random_numbers_and_keeps_each_modules_mode():
    model = build("gpt2").train()
    model.transformer.h[0].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    assert plait.compact(plait.compact(model)) is model
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("a cache was passed or asked for", lambda _: {"use_cache": True}),
        ("a cache was passed or asked for", lambda _: {"past_key_values": transformers.DynamicCache()}),
        ("attentions were asked for", lambda _: {"output_attentions": True}),
        ("a ready-made attention mask was passed", lambda width: {"attention_mask": torch.zeros(10, 1, width, width)}),
    ],
)
def test_a_call_that_cannot_be_served_goes_through_unchanged(reason, options):
    plain = build("llama", attn_implementation="eager")
    model, batch = plait.compact(copy.deepcopy(plain)), without_labels(batch_for(plain))
    actual, expected = (each(**batch | options(batch["input_ids"].shape[1])) for each in (model, plain))
    assert torch.equal(actual.logits, expected.logits)
    assert list(actual) == list(expected)
    assert (plait.savings(model).unchanged, plait.savings(model).tokens) == ({reason: 1}, 0)


@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("t5", "Seq2SeqLM")])
def test_an_ordinary_call_is_served_whatever_the_config_says_of_caching(kind, head):
    model = plait.compact(build(kind, head, use_cache=True))
    assert model(**batch_for(model)).past_key_values is None
    assert not plait.savings(model).unchanged


def test_savings_say_the_route_its_reason_and_the_tokens():
    model = plait.compact(torch.nn.ModuleDict({"a": build("mpnet", ""), "b": build("llama")}))
    model["b"](input_ids=torch.tensor([[5, 6, 7, 8]] * 100))
    model["b"](input_ids=torch.tensor([[5]]), use_cache=True)
    first, second, *rest = str(plait.savings(model)).splitlines()
    assert first.startswith("MPNetModel at a runs in parts, since ")
    assert second.startswith("LlamaModel at b.model runs " + ("flat." if HAS_FLAT_ROUTE else "in parts"))
    assert rest == [
        "Computed 4 of 400 tokens, which saved 99%.",
        "1 call went through unchanged: a cache was passed or asked for.",
    ]


def test_what_is_no_model_or_no_option_is_refused():
    with pytest.raises(plait.Error, match="Linear holds none"):
        plait.compact(torch.nn.Linear(2, 2))
    with pytest.raises(plait.Error, match="share must be True, False or None"):
        plait.compact(build("llama"), share="yes")


@pytest.mark.newest
@pytest.mark.parametrize("compact_first", [False, True])
@pytest.mark.parametrize("method", ["lora", "prompt", "prefix"])
def test_peft_adapters_get_their_gradients(method, compact_first):
    import peft

    def adapted(model):
        config = {
            "lora": peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False),
            "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
            "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        }
        return peft.get_peft_model(model, config[method]).eval()

    model = adapted(plait.compact(build("llama"))) if compact_first else plait.compact(adapted(build("llama")))
    results = [loss_and_gradients(each, each(**batch_for(each)).loss) for each in (model, adapted(build("llama")))]
    assert_equal(*results)
    assert bool(plait.savings(model).unchanged) == (method == "prefix")  # which is a cache


@pytest.mark.newest
@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_a_sentence_transformer_gives_the_same_embeddings(kind, tmp_path):
    from sentence_transformers import SentenceTransformer

    build(kind, "", vocab_size=len(small_tokenizer())).save_pretrained(tmp_path)
    small_tokenizer().save_pretrained(tmp_path)
    model, plain = (SentenceTransformer(str(tmp_path), device="cpu") for _ in range(2))
    texts = [SENTENCES[0] * 8, *SENTENCES * 4]
    torch.testing.assert_close(plait.compact(model).encode(texts), plain.encode(texts), atol=1e-4, rtol=0)
    assert plait.savings(model).computed < plait.savings(model).tokens / 2


@pytest.mark.newest
def test_trls_preference_trainer_takes_the_same_steps(tmp_path):
    import datasets
    import trl

    pairs = [{"prompt": SENTENCES[0], "chosen": f" {text}", "rejected": " No."} for text in SENTENCES]

    def trained(prepare):
        model, reference = (prepare(build("llama", vocab_size=len(small_tokenizer()))) for _ in range(2))
        options = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "optim": "sgd"}
        args = trl.DPOConfig(tmp_path, max_steps=2, learning_rate=0.5, **options)
        data = datasets.Dataset.from_list(pairs)
        trl.DPOTrainer(model, reference, args, train_dataset=data, processing_class=small_tokenizer()).train()
        return model

    model = trained(plait.compact)
    assert_equal(model.state_dict(), trained(lambda model: model).state_dict())
    assert plait.savings(model).computed < plait.savings(model).tokens / 2
