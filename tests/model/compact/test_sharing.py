"""What is said of a model before training agrees with what its calls then compute."""

import pytest

torch = pytest.importorskip("torch")

from architectures import as_padded, build

import plait
from plait._model.compact.sharing import why_prefixes_are_not_shared

pytestmark = pytest.mark.newest

ROWS = [[*range(5, 25), last] for last in (30, 31, 32)]


def with_adapter(kind, **options):
    import peft

    return peft.get_peft_model(plait.compact(build("llama")), getattr(peft, kind)(task_type="CAUSAL_LM", **options))


def hooked():
    model = plait.compact(build("llama"))
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "in_training", "in_evaluation"),
    [
        (lambda: plait.compact(build("llama")), None, None),
        (lambda: plait.compact(build("lfm2", layer_types=["conv", "full_attention"])), None, None),
        (lambda: plait.compact(build("gpt2")), "dropout is on", None),
        (lambda: plait.compact(build("gpt2"), share=True), None, None),
        (lambda: plait.compact(build("llama"), share=False), "share=False", "share=False"),
        (lambda: plait.compact(build("bert", "MaskedLM")), "is an encoder", "is an encoder"),
        (lambda: plait.compact(build("bloom")), "does not run flat", "does not run flat"),
        (lambda: plait.compact(build("llama", output_hidden_states=True)), "output_hidden_states", None),
        (lambda: with_adapter("LoraConfig"), None, None),
        (lambda: with_adapter("LoraConfig", lora_dropout=0.1), "dropout is on", None),
        (lambda: with_adapter("PromptTuningConfig", num_virtual_tokens=2), "virtual tokens", "virtual tokens"),
        (hooked, "a hook", "a hook"),
    ],
)
def test_there_is_a_reason_exactly_if_a_call_shares_no_prefix(make, in_training, in_evaluation):
    model = make()
    for training, words in ((True, in_training), (False, in_evaluation)):
        model.train(not training)
        random_state, before = torch.get_rng_state(), plait.savings(model)
        reason = why_prefixes_are_not_shared(model, training=training)
        assert words in reason if words else reason is None
        assert {module.training for module in model.modules()} == {not training}
        assert torch.equal(torch.get_rng_state(), random_state)

        with torch.set_grad_enabled(training):
            model.train(training)(**as_padded(ROWS))
        assert (plait.savings(model).computed - before.computed == 23) == (reason is None)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: build("llama"), "Call plait.compact"),
        (lambda: build("t5", "Seq2SeqLM"), "encoder-decoder"),
        (lambda: torch.nn.Linear(2, 2), "no transformers model"),
        (lambda: torch.compile(plait.compact(build("llama")), backend="eager"), "Compile its layers"),
        (lambda: plait.compact(build("mamba")), "cannot continue from a state"),
    ],
)
def test_other_models_that_compute_every_row_are_named(make, words):
    assert words in why_prefixes_are_not_shared(make(), training=True)


@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("bert", "MaskedLM")])
def test_a_model_that_cannot_run_yet_is_judged_by_its_modules(kind, head):
    model = build(kind, head)
    model.config._attn_implementation = "flash_attention_2"  # which a CPU lacks
    reason = why_prefixes_are_not_shared(plait.compact(model), training=False)
    assert set(plait.savings(model).routes.values()) == {"none"}
    assert reason is None if kind == "llama" else "is an encoder" in reason
