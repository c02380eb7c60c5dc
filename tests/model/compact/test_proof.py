"""A model is tried out where it runs, and no precision lets in what another refuses."""

import copy

import pytest

torch = pytest.importorskip("torch")

from architectures import assert_equal, batch_for, build, outcome, relative_difference, twins
from torch.utils.checkpoint import checkpoint

import plait

PACKED = plait.Spec({"text": plait.Tokens("ids", layout="packed")})


def route_of(model):
    [route] = plait.savings(model).routes.values()
    return route


@pytest.mark.parametrize(
    ("kind", "head", "reason"),
    [
        ("big_bird", "MaskedLM", "sparse attention"),
        ("convbert", "MaskedLM", "differs by"),
        ("fnet", "", "(in parts|unexpected keyword)"),
    ],
)
def test_a_model_with_no_exact_route_is_refused_and_left_alone(kind, head, reason):
    model = build(kind, head)
    with pytest.raises(plait.Error, match=f"cannot be compacted exactly.*{reason}"):
        plait.compact(model)
    with pytest.raises(plait.Error, match="not compacted"):
        plait.savings(model)


@pytest.mark.newest
def test_a_model_that_attends_otherwise_without_a_mask_is_refused():
    with pytest.raises(plait.Error, match="cannot be compacted exactly"):
        plait.compact(build("gemma", use_bidirectional_attention=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["convbert", "mobilebert"])
def test_reading_the_padding_is_found_where_rounding_is_larger(kind, dtype):
    with pytest.raises(plait.Error, match="cannot be compacted exactly"):
        plait.compact(build(kind, "", initializer_range=0.02).to(dtype))


class Smear(torch.nn.Module):
    """Mixes each token with the one so many columns before it, by a weight that is still zero."""

    def __init__(self, inner, shift):
        super().__init__()
        self.inner, self.shift, self.gate = inner, shift, torch.nn.Parameter(torch.zeros(()))

    def forward(self, states):
        return self.inner(states) + self.gate * torch.nn.functional.pad(states, (0, 0, self.shift, -self.shift))


@pytest.mark.parametrize("shift", [1, 5, -1])
def test_mixing_whose_weights_are_still_zero_is_found(shift):
    compact, plain = twins("llama")
    for model in (compact, plain):  # after the first proof
        model.model.layers[0].mlp = Smear(model.model.layers[0].mlp, shift)
    assert_equal(outcome(compact, batch_for(plain)), outcome(plain, batch_for(plain)))
    assert route_of(compact) != "flat"


def test_a_forward_that_is_patched_later_is_tried_out():
    compact, plain = twins("llama")
    for model in (compact, plain):
        model.model.layers[0].mlp.forward = lambda states: states.cumsum(1)
    assert_equal(outcome(compact, batch_for(plain)), outcome(plain, batch_for(plain)))


def test_embeddings_that_count_their_tokens_are_refused():
    model = build("llama")
    model.get_input_embeddings().scale_grad_by_freq = True
    with pytest.raises(plait.Error, match="how often a batch has each token"):
        plait.compact(model)


@pytest.mark.newest
def test_check_packing_finds_what_shows_only_in_long_packs():
    assert not plait.check_packing(build("falcon", alibi=True), PACKED)
    masked = plait.Spec({"text": plait.Tokens("ids", layout=plait.Packed(mask="causal"))})
    check = plait.check_packing(build("llama4_text", intermediate_size_mlp=16), masked)
    assert "chunks of attention" in str(check)
    assert check.options == {"layout": plait.Packed()}


class Halving(torch.nn.Module):
    """Changes no output, and halves the gradient of a lone row."""

    def forward(self, states):
        return states if len(states) > 1 else (states + states.detach()) / 2


def test_a_route_with_the_right_outputs_and_wrong_gradients_is_not_taken():
    compact, plain = twins("llama")
    for model in (compact, plain):
        model.model.norm = torch.nn.Sequential(model.model.norm, Halving())
    assert_equal(outcome(compact, batch_for(plain)), outcome(plain, batch_for(plain)))
    assert "gradient differs" in str(plait.savings(compact))


@pytest.mark.newest
def test_check_packing_compares_gradients_too():
    class HalvingLongRows(torch.nn.Module):
        def forward(self, states):
            return states if states.shape[1] < 20 else (states + states.detach()) / 2

    model = build("llama")
    model.model.norm = torch.nn.Sequential(model.model.norm, HalvingLongRows())
    assert "the gradients differ" in str(plait.check_packing(model, PACKED))


class Coarse(torch.nn.Linear):
    """As a quantized layer: no tensor shows its precision, and its sums follow the number of tokens."""

    def forward(self, states):
        rounded, cut = states.bfloat16().float(), states.shape[:2].numel() % states.shape[2]
        sums = rounded[..., :cut] @ self.weight.T[:cut] + rounded[..., cut:] @ self.weight.T[cut:]
        return sums.bfloat16().float()


@pytest.mark.newest
def test_rounding_is_measured_and_not_read_from_the_weights():
    model = build("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=6, initializer_range=0.05)
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.__class__ = Coarse
    assert plait.check_packing(model, PACKED)
    assert route_of(plait.compact(model)) == "flat"


@pytest.mark.newest
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "mixtral", "qwen3_moe", "gpt_oss"])
def test_a_model_in_half_precision_runs_flat(kind, dtype):
    plain = build(kind).to(dtype)
    compact, batch = plait.compact(copy.deepcopy(plain)), batch_for(plain)
    exact = outcome(copy.deepcopy(plain).float(), batch)
    ours, theirs = (relative_difference(outcome(model, batch), exact) for model in (compact, plain))
    assert route_of(compact) == "flat"
    assert ours < 2 * theirs


class OnlyWhere(torch.nn.Identity):
    """As a kernel that does not run on every device."""

    can_run = False

    def forward(self, states):
        if not self.can_run:
            raise NotImplementedError("no kernel for this device")
        return states


def test_a_model_that_cannot_run_yet_is_tried_when_it_is_called():
    model, plain = build("llama"), build("llama")
    model.model.norm = torch.nn.Sequential(model.model.norm, kernel := OnlyWhere())
    assert route_of(plait.compact(model)) == "none"
    assert "no kernel for this device" in str(plait.savings(model))
    kernel.can_run = True
    assert_equal(
        {"logits": outcome(model, batch_for(plain))["logits"]}, {"logits": outcome(plain, batch_for(plain))["logits"]}
    )
    assert plait.savings(model).computed < plait.savings(model).tokens


class LeaksInHalfPrecision(torch.nn.Module):
    def forward(self, states):
        return states + states.mean((0, 1)) if (states[0] @ states[0].T).dtype == torch.bfloat16 else states


def test_a_model_is_tried_again_under_autocast():
    plain = build("llama")
    plain.model.norm = torch.nn.Sequential(plain.model.norm, LeaksInHalfPrecision())
    compact, batch = plait.compact(copy.deepcopy(plain)), batch_for(plain)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(compact(**batch).logits, plain(**batch).logits)
    assert plait.savings(compact).tokens == 0
    compact(**batch)
    assert plait.savings(compact).tokens > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_proof_may_fall_within_a_callers_checkpoint(reentrant):
    def gradient(model):
        embeddings = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()

        def loss(embeddings):
            return model(inputs_embeds=embeddings, attention_mask=batch["attention_mask"], labels=batch["labels"]).loss

        checkpoint(loss, embeddings, use_reentrant=reentrant).backward()
        return embeddings.grad

    batch = batch_for(build("llama"))
    torch.testing.assert_close(*map(gradient, twins("llama")))


def test_a_proof_leaves_no_gradients_and_works_in_inference_mode():
    compact, plain = twins("llama")
    assert all(weight.grad is None for weight in compact.parameters())
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        compact(**batch_for(plain))
    assert not plait.savings(compact).unchanged
