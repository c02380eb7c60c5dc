"""Recurrent, convolutional and linear-attention layers on the flat route."""

import copy

import pytest

torch = pytest.importorskip("torch")

import transformers
from architectures import as_padded, assert_equal, batch_for, build, outcome, random_rows, twins
from tiny_models import loss_and_gradients

import plait
from plait import ops

pytestmark = pytest.mark.newest

LINEAR, CONV = {"layer_types": ["linear_attention", "full_attention"]}, {"layer_types": ["conv", "full_attention"]}
CARRY_STATES = {
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR,
    "qwen3_next": LINEAR,
    "olmo_hybrid": LINEAR,
    "lfm2": CONV,
    "lfm2_moe": CONV | {"num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "nemotron_h": {},
    "zaya": {"num_experts_per_tok": 1},
}
# The first Mamba's scan starts from no state, and MiniMax has a cache of its own.
START_AFRESH = {"mamba": {}, "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1}, "minimax": {}}
FAMILIES = CARRY_STATES | START_AFRESH


def close_forks():
    """Forks one token apart, branches of one token, a row within another, and two prompts of one length."""
    generator = torch.Generator().manual_seed(0)
    prompt, other, answer = torch.randint(10, 100, (3, 50), generator=generator).tolist()
    ends = [[5], [6, 5], [6, 6, 5], [6, 6, 6], [7, *answer, 5], [7, *answer, 6, 6], [7, *answer[:9]], []]
    return as_padded([*(prompt + end for end in ends), [*other, 5, 5], [*other, 6], [5, 6, 7]])


def tokens_of_first_layer(model, batch):
    """How many the first recurrent layer's first projection gets, in all its calls."""
    names = ("mixer", "mamba", "linear_attn", "conv", "qkv_proj")
    layer = next(module for name, module in model.named_modules() if name.rpartition(".")[2] in names)
    linears = [module for module in layer.modules() if isinstance(module, torch.nn.Linear)] or [layer]
    counts, forward = [], linears[0].forward
    linears[0].forward = lambda states: counts.append(states.shape[:2].numel()) or forward(states)
    model(**batch)  # which tries the patched model out
    counts.clear()
    model(**batch)
    return sum(counts)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_runs_flat_with_the_plain_calls_gradients(kind):
    compact, plain = twins(kind, **FAMILIES[kind])
    for batch in (close_forks(), batch_for(plain, left=True, longest=40)):
        assert_equal(outcome(compact, batch), outcome(plain, batch), tolerance=2e-3)
    savings = plait.savings(compact)
    assert (list(savings.routes.values()), savings.unchanged) == (["flat"], {})
    if kind in CARRY_STATES:
        assert tokens_of_first_layer(compact, close_forks()) < 0.45 * close_forks()["attention_mask"].sum()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [*CARRY_STATES, "mamba"])
def test_checkpointed_layers_keep_each_calls_own_segments(kind, reentrant):
    results = []
    for model in (models := twins(kind, **FAMILIES[kind])):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss = model(**close_forks()).loss + model(**batch_for(model, longest=20)).loss
        results.append(loss_and_gradients(model, loss))
    assert_equal(*results, tolerance=2e-3)
    assert plait.savings(models[0]).computed < plait.savings(models[0]).tokens / 2


@pytest.mark.parametrize("seed", range(8))
def test_random_trees(seed):
    kind = ("lfm2", "qwen3_5_text")[seed % 2]
    compact, plain = twins(kind, **FAMILIES[kind])
    batch = as_padded(random_rows(seed, count=6 + 5 * seed, longest=200 - 15 * seed))
    assert_equal(outcome(compact, batch), outcome(plain, batch), tolerance=2e-3)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2", "mamba"])
def test_a_packs_sequences_each_start_from_no_state(kind):
    compact, plain = twins(kind, **FAMILIES[kind])
    rows = random_rows(longest=30)
    pack = plait.Spec({"text": plait.Tokens("ids", layout="packed")}).collate([{"ids": row} for row in rows]).main
    torch.testing.assert_close(compact(**pack).logits[0], outcome(plain, as_padded(rows))["logits"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["lfm2", "bamba"])
def test_a_pack_that_only_its_positions_mark_is_kept_apart_or_refused(kind):
    compact, plain = twins(kind, **FAMILIES[kind])
    rows = random_rows(longest=30)
    pack = transformers.DataCollatorWithFlattening()([{"input_ids": row, "labels": row} for row in rows])
    alone = [{"input_ids": torch.tensor([row]), "labels": torch.tensor([row])} for row in rows]
    expected = torch.cat([ops.label_log_probs(plain, each)[0] for each in alone])
    torch.testing.assert_close(ops.label_log_probs(compact, pack)[0], expected, atol=1e-3, rtol=0)
    with pytest.raises(plait.Error, match="does not keep a pack's sequences apart"):
        ops.label_log_probs(plain, pack)
    with pytest.raises(plait.Error, match="would let its sequences read each other"):
        compact(**pack, output_attentions=True)


def test_a_masked_token_within_a_row_goes_through_unchanged():
    compact, plain = twins("lfm2", **CONV)
    batch = close_forks()
    batch["attention_mask"][0, 5], batch["labels"][0, 5:7] = 0, -100
    assert_equal(outcome(compact, batch), outcome(plain, batch))
    assert list(plait.savings(compact).unchanged) == ["its outputs depend on masked tokens within a row"]


def test_a_layer_that_ignores_its_state_is_found_in_half_precision():
    model = plait.compact(build("mamba", initializer_range=0.02).bfloat16())
    assert tokens_of_first_layer(model, close_forks()) >= close_forks()["attention_mask"].sum() - 150


def test_the_balancing_loss_of_a_hybrid_is_served():
    compact, plain = twins("qwen3_next", router_aux_loss_coef=1.0, **LINEAR)
    batch = close_forks() | {"output_router_logits": True}
    assert_equal(outcome(compact, batch), outcome(plain, batch), tolerance=2e-3)
    assert not plait.savings(compact).unchanged


def test_a_hybrid_still_generates_and_its_copy_runs_flat():
    compact, plain = twins("qwen3_5_text", **LINEAR)
    ids = close_forks()["input_ids"][:2, :20]
    assert torch.equal(*(model.generate(ids, max_new_tokens=3) for model in (compact, plain)))
    copied = copy.deepcopy(compact)
    torch.nn.init.zeros_(compact.model.layers[0].linear_attn.out_proj.weight)
    assert_equal(outcome(copied, close_forks()), outcome(plain, close_forks()), tolerance=2e-3)
