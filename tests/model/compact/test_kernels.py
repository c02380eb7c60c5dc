"""Each attention kernel gives the plain call's results, within the memory that it promises."""

import copy
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import transformers
from architectures import as_padded, assert_equal, batch_for, build, outcome, random_rows, relative_difference, twins
from torch.utils._python_dispatch import TorchDispatchMode

import plait
from plait import ops

pytestmark = pytest.mark.newest
LONG = {"max_position_embeddings": 4000}


@pytest.fixture
def flash():
    import flash

    with flash.flash_attention(torch.device("cpu")):
        yield flash


def tokens(count, seed):
    return torch.randint(5, 100, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def long_tree():
    """Branches of several blocks each, short ones that join, and a row that shares nothing."""
    prompt, answer = tokens(900, 0), tokens(1100, 1)
    short = [prompt + answer[: 500 + number] + tokens(5, number + 9) for number in range(3)]
    return as_padded([prompt + answer, prompt + tokens(1300, 2), prompt[:40] + tokens(300, 3), tokens(70, 4), *short])


def sdpa_calls(action):
    """Return the shapes of the query and the key, and the mask, of each call of SDPA."""
    calls = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if function is torch.nn.functional.scaled_dot_product_attention:
                calls.append((args[0].shape, args[1].shape, kwargs.get("attn_mask")))
            return function(*args, **kwargs)

    with Watching(), torch.no_grad():
        action()
    return calls


def saved_bytes(action):
    """Of the distinct tensors that are kept for the backward pass."""
    kept = {}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        action()
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


@pytest.mark.parametrize(
    ("kind", "head", "options"),
    [
        ("llama", "CausalLM", {}),
        ("llama", "CausalLM", {"attn_implementation": "eager"}),
        ("mistral", "CausalLM", {"sliding_window": 300}),
        ("llama4_text", "CausalLM", {"attention_chunk_size": 400, "intermediate_size_mlp": 16}),
        ("modernbert", "MaskedLM", {"local_attention": 128}),
        ("bert", "MaskedLM", {"attn_implementation": "eager"}),
    ],
)
def test_long_branches_are_cut_into_blocks_and_give_the_same(kind, head, options):
    compact, plain = twins(kind, head, num_attention_heads=2, **LONG, **options)
    batch = {key: values[[0, 1, 2, 3, 5]] for key, values in long_tree().items()}
    assert_equal(outcome(compact, batch), outcome(plain, batch), tolerance=2e-3)
    assert not plait.savings(compact).unchanged


@pytest.mark.parametrize("seed", range(10))
def test_random_trees_under_random_windows(seed):
    window = (3, 20, 70, 260, 1000)[seed % 5]
    compact, plain = twins("qwen2", sliding_window=window, attn_implementation=("sdpa", "eager")[seed % 2])
    batch = as_padded(random_rows(seed, count=4 + 3 * seed, longest=390 - 35 * seed), left=seed % 3 == 0)
    assert_equal(outcome(compact, batch), outcome(plain, batch), tolerance=1e-3)


def test_no_mask_is_larger_than_a_block_of_queries_by_its_keys():
    model = plait.compact(build("llama", num_hidden_layers=1, **LONG))
    masks = [mask for *_, mask in sdpa_calls(lambda: model(**long_tree())) if mask is not None]
    assert masks
    assert max(mask.shape[2] for mask in masks) <= 1024


def test_a_window_limits_the_keys_and_one_wider_than_every_row_needs_no_mask():
    narrow, wide = (plait.compact(build("mistral", sliding_window=size, **LONG)) for size in (64, 4096))
    assert max(keys[2] for _, keys, _ in sdpa_calls(lambda: narrow(**long_tree()))) <= 320
    calls = sdpa_calls(lambda: wide(**as_padded([tokens(300, 0), tokens(90, 1)])))
    assert calls
    assert [mask for *_, mask in calls] == [None] * len(calls)


def test_many_batches_make_few_shapes():
    model = plait.compact(build("llama", num_hidden_layers=1, **LONG))
    lengths = torch.randint(20, 500, (60, 7), generator=torch.Generator().manual_seed(1)).tolist()
    batches = [as_padded([tokens(512, 0), *map(tokens, each, range(1, 8))]) for each in lengths]
    assert len({call[:2] for call in sdpa_calls(lambda: [model(**batch) for batch in batches])}) <= 40


@pytest.mark.parametrize("kernel", ["sdpa", "flash"])
def test_a_tree_keeps_what_one_row_of_as_many_tokens_does(kernel, flash):
    plain = build("llama", "", **LONG)
    tree = {key: values for key, values in long_tree().items() if key != "labels"}
    compact = copy.deepcopy(plain)
    if kernel == "flash":  # which stands for any kernel that saves its inputs and its result

        def fused(q, k, v, **_):
            keys = (each.transpose(0, 1)[None] for each in (k, v))
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(q.transpose(0, 1)[None], *keys, enable_gqa=True)[0].transpose(0, 1)

        plain, compact = plain.bfloat16(), flash.use_flash(compact.bfloat16())
    plait.compact(compact)
    replaced = mock.patch.object(flash.utils, "_flash_varlen_fn", fused if kernel == "flash" else None)
    with replaced:
        ours = saved_bytes(lambda: compact(**tree))
    row = torch.tensor([tokens(plait.savings(compact).computed, 0)])
    assert ours < 1.1 * saved_bytes(lambda: plain(row, use_cache=False))


def test_the_backward_pass_may_run_twice():
    gradients = []
    for model in twins("llama"):
        loss = model(**batch_for(model)).loss
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    assert_equal(*gradients)


@pytest.mark.parametrize(("kind", "head"), [("bert", "MaskedLM"), ("gpt2", "CausalLM")])
def test_under_dropout_the_gradient_is_that_of_the_loss(kind, head):
    model = plait.compact(build(kind, head).double(), share=True).train()
    batch, weight = batch_for(model), model.get_input_embeddings().weight
    direction = torch.randn_like(weight).index_fill(0, torch.tensor(1), 0)  # the padding id gets no gradient

    def loss_after(step):
        weight.data += step * direction
        torch.manual_seed(0)
        return model(**batch).logits[batch["attention_mask"].bool()].sin().mean()

    [gradient] = torch.autograd.grad(loss_after(0), weight)
    slope = (loss_after(1e-6) - loss_after(-2e-6)) / 2e-6
    torch.testing.assert_close((gradient * direction).sum(), slope, rtol=1e-4, atol=0)


class Largest(TorchDispatchMode):
    """The most floats in any tensor that is made."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_logits_at_the_labels_make_no_states_at_the_batchs_shape(kind):
    model = plait.compact(build(kind, hidden_size=256, **LONG))
    batch = as_padded([tokens(100, 0)] * 200 + [tokens(8, 1)])
    batch["labels"][:, :-2] = -100
    with Largest() as largest:
        ops.label_log_probs(model, batch).sum().backward()
    assert largest.elements < batch["input_ids"].numel() * 256 / 10


def test_a_pack_in_parts_is_not_padded_to_its_longest_sequence():
    model = plait.compact(build("deberta-v2", ""))
    records = [{"ids": tokens(5 if number else 60, number)} for number in range(300)]
    pack = plait.Spec({"text": plait.Tokens("ids", layout="packed")}).collate(records).main
    with torch.no_grad(), Largest() as largest:
        states = model(**pack).last_hidden_state
    assert largest.elements <= 2 * states.numel()


@pytest.mark.parametrize("under_autocast", [False, True])
@pytest.mark.parametrize(
    ("kind", "head", "options"),
    [
        ("llama", "CausalLM", {}),
        ("gemma2", "CausalLM", {"attn_logit_softcapping": 0.5}),
        ("gpt_oss", "CausalLM", {}),
        ("lfm2", "CausalLM", {"layer_types": ["conv", "full_attention"]}),
        ("modernbert", "MaskedLM", {}),
    ],
)
def test_flash_attention_is_kept_with_its_window_soft_cap_and_sinks(kind, head, options, under_autocast, flash):
    plain = flash.use_flash(build(kind, head, **options).to(torch.float32 if under_autocast else torch.bfloat16))
    compact, batch = plait.compact(copy.deepcopy(plain)), batch_for(plain)
    with torch.autocast("cpu", torch.bfloat16, enabled=under_autocast):
        assert relative_difference(outcome(compact, batch), outcome(plain, batch)) < 0.01
        assert not sdpa_calls(lambda: compact(**batch))
    assert list(plait.savings(compact).routes.values()) == ["flat"]
    assert not plait.savings(compact).unchanged


def test_flash_attention_takes_many_long_paths_in_several_calls(flash):
    plain = flash.use_flash(build("llama", "", num_hidden_layers=1).bfloat16())
    compact, prompt = plait.compact(copy.deepcopy(plain)), tokens(300, 0)
    ids = torch.tensor([prompt + tokens(3, number + 1) for number in range(250)])
    with mock.patch.object(flash.utils, "_flash_varlen_fn", wraps=flash.slow_varlen) as kernel:
        actual = compact(ids)[0][::25]
    assert kernel.call_count == 2
    torch.testing.assert_close(actual, plain(ids[::25])[0], atol=0.05, rtol=0.05)


def test_a_kernel_of_another_make_is_kept():
    calls = []

    def kernel(module, query, *rest, **options):
        calls.append(query.shape)
        return transformers.models.gemma2.modeling_gemma2.eager_attention_forward(module, query, *rest, **options)

    transformers.AttentionInterface.register("another", kernel)
    transformers.AttentionMaskInterface.register("another", transformers.masking_utils.eager_mask)
    compact, plain = twins("gemma2", attn_implementation="another")
    expected = outcome(plain, batch_for(plain))
    calls.clear()
    assert_equal(outcome(compact, batch_for(plain)), expected)
    assert calls


class HostWaits(TorchDispatchMode):
    """The operations that would make the host wait for a GPU, or copy to it."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(name in str(function) for name in ("_local_scalar_dense", "nonzero", "lift_fresh", "is_nonzero")):
            self.found.append(str(function))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("kind", "options"), [("gemma2", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})])
def test_no_layer_waits_for_the_host(kind, options):
    model, waits = plait.compact(build(kind, **LONG, **options)), HostWaits()

    def watched(forward):
        def run(*args, **kwargs):
            with waits:
                return forward(*args, **kwargs)

        return run

    for layer in model.model.layers:
        layer.forward = watched(layer.forward)
    model(**long_tree())  # which tries the patched model out
    waits.found.clear()
    model(**long_tree())
    assert plait.savings(model).tokens
    assert waits.found == []
