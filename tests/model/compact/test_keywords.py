"""A batch's own values do not keep compact from serving a call, and a tensor that the model reads is honoured."""

import copy

import pytest

torch = pytest.importorskip("torch")

import transformers
from architectures import assert_equal, batch_for, build, outcome, twins

import plait
from plait import ops

pytestmark = pytest.mark.newest


def values_for(batch):
    shape = batch["labels"].shape
    by_token = {name: torch.rand(shape) for name in ("old_log_probs", "advantages", "weights", "values")}
    return by_token | {"loss_mask": batch["labels"] != -100, "top_ids": torch.ones(*shape, 3, dtype=torch.int64)}


@pytest.mark.parametrize(
    ("kind", "head", "options"),
    [
        ("llama", "CausalLM", {}),
        ("qwen3_5_text", "CausalLM", {"layer_types": ["linear_attention", "full_attention"]}),
        ("qwen3_moe", "CausalLM", {}),
        ("bert", "MaskedLM", {}),
        ("bart", "Seq2SeqLM", {}),
    ],
)
def test_values_that_the_model_ignores_change_nothing(kind, head, options):
    model, plain = twins(kind, head, **options)
    batch = batch_for(model, longest=60)
    assert_equal(outcome(model, batch | values_for(batch)), outcome(plain, batch | values_for(batch)), 1e-3)
    with_values = plait.savings(model)
    assert not with_values.unchanged
    ops.label_log_probs(model, batch)
    assert plait.savings(model).computed == 2 * with_values.computed < 2 * with_values.tokens


class Named(torch.nn.Module):
    """Wraps a layer, and scales its output by a tensor that it finds among its keywords."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, states, gate=None, **kwargs):
        return self.scaled(self.layer(states, **kwargs), gate)

    def scaled(self, states, factors):
        return states if factors is None else states * factors[..., None]


class OnlyInTraining(Named):
    def forward(self, states, **kwargs):
        return self.scaled(self.layer(states, **kwargs), kwargs.get("gate") if self.training else None)


class ByComputedName(Named):
    key = "gate"

    def forward(self, states, **kwargs):
        return self.scaled(self.layer(states, **kwargs), kwargs.get(self.key))


@pytest.mark.parametrize("wrapper", [Named, OnlyInTraining, ByComputedName])
def test_a_keyword_that_a_layer_reads_is_honoured(wrapper):
    plain = build("llama").train()
    plain.model.layers[0] = wrapper(plain.model.layers[0])
    model, batch = plait.compact(copy.deepcopy(plain)), batch_for(plain)
    batch |= values_for(batch)
    model(**batch)
    assert not plait.savings(model).unchanged

    gated = batch | {"gate": torch.rand(batch["labels"].shape)}
    assert not torch.allclose(plain(**gated).loss, plain(**batch).loss, atol=1e-3)
    assert_equal(outcome(model, gated), outcome(plain, gated))
    torch.testing.assert_close(ops.label_log_probs(model, gated), ops.label_log_probs(plain, gated))
    assert plait.savings(model).unchanged == {"gate was passed": 2}


def test_a_keyword_that_transformers_attention_reads_is_honoured():
    model, plain = twins("llama")
    batch = batch_for(model)
    width = batch["labels"].shape[1]
    biased = batch | {"position_bias": torch.randn(1, 4, width, width)}
    assert not torch.allclose(plain(**biased).loss, plain(**batch).loss, atol=1e-3)
    assert_equal(outcome(model, biased), outcome(plain, biased))


def test_a_head_still_gets_what_its_backbone_ignores():
    class Weighted(transformers.LlamaForCausalLM):
        def forward(self, **kwargs):
            return super().forward(**kwargs).loss * kwargs["weights"].mean()

    plain = Weighted(build("llama").config)
    model, batch = plait.compact(copy.deepcopy(plain)), batch_for(plain)
    batch |= values_for(batch)
    torch.testing.assert_close(model(**batch), plain(**batch))
    assert not plait.savings(model).unchanged
