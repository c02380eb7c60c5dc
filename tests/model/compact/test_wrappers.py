"""Compiled layers, a device map, QLoRA, and other threads."""

import copy
import threading

import pytest

torch = pytest.importorskip("torch")

import transformers
from architectures import assert_equal, batch_for, build, outcome, relative_difference, twins
from tiny_models import loss_and_gradients

import plait
from plait import ops

pytestmark = pytest.mark.newest


@pytest.fixture
def backend():
    """Counts its graphs, and compiles their backward passes too."""

    def compiler(graph, inputs):
        compiler.graphs += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiler.graphs = 0
    torch._dynamo.reset()
    yield compiler
    torch._dynamo.reset()


def assert_same_steps(compact, plain, seeds=(0, 1, 2)):
    for seed in seeds:
        batch = batch_for(plain, seed=seed)
        actual = {name.replace("_orig_mod.", ""): value for name, value in outcome(compact, batch).items()}
        assert_equal(actual, outcome(plain, batch), tolerance=2e-3)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_layers_are_one_graph_for_all_layers_and_batches(backend, checkpointed, monkeypatch):
    compact, plain = twins("mistral")
    if checkpointed:  # transformers' attention has a side effect, which dynamo would refuse within a checkpoint
        monkeypatch.setattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True)
        compact.train().gradient_checkpointing_enable()
    for layer in compact.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same_steps(compact, plain)
    assert 0 < backend.graphs <= 2  # one for the first shape, and one for any
    assert not plait.savings(compact).unchanged


def test_compiled_layers_keep_flash_attention_and_its_sinks(backend):
    import flash

    with flash.flash_attention(torch.device("cpu")):
        plain = flash.use_flash(build("gpt_oss").bfloat16())
        compact, batch = plait.compact(copy.deepcopy(plain)), batch_for(plain)
        for layer in compact.model.layers:
            layer.self_attn.compile(backend=backend, fullgraph=True)
        actual, expected = outcome(compact, batch), outcome(plain, batch)
    sinks = "model.layers.0.self_attn.sinks"
    assert relative_difference(actual, expected) < 0.01
    assert relative_difference({sinks: actual[sinks]}, {sinks: expected[sinks]}) < 0.1


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"attn_implementation": "eager"}), ("lfm2", {"layer_types": ["conv", "full_attention"]})],
)
def test_eager_attention_and_recurrent_layers_run_between_graphs(backend, kind, options):
    compact, plain = twins(kind, **options)
    for layer in compact.model.layers:
        layer.compile(backend=backend)
    assert_same_steps(compact, plain, seeds=(0, 1))
    assert backend.graphs
    assert not plait.savings(compact).unchanged


@pytest.mark.parametrize("compact_first", [False, True])
def test_regional_compilation_compiles_the_layers_and_keeps_the_savings(backend, compact_first):
    from accelerate.utils import compile_regions

    plain, model = build("llama"), build("llama")
    model = compile_regions(plait.compact(model) if compact_first else model, backend=backend)
    model = model if compact_first else plait.compact(model)
    assert_same_steps(model, plain, seeds=(0,))
    assert backend.graphs
    assert plait.savings(model).computed < plait.savings(model).tokens
    torch.testing.assert_close(*(ops.label_log_probs(each, batch_for(plain)) for each in (model, plain)))


def test_compiling_the_whole_model_warns_that_nothing_is_saved(backend):
    model = torch.compile(plait.compact(build("olmo2")).train(), backend=backend, fullgraph=True)
    with pytest.warns(UserWarning, match="the whole model is compiled"):
        model(**batch_for(model))


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})])
def test_a_model_with_a_device_map_and_offloaded_layers(kind, options, tmp_path):
    plain = build(kind, tie_word_embeddings=False, **options)
    plain.save_pretrained(tmp_path)
    places = {f"model.{name}": "cpu" for name, _ in plain.model.named_children() if name != "layers"}
    places |= {"model.embed_tokens": "disk", "model.layers.0": "disk", "model.layers.1": "cpu", "lm_head": "cpu"}
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, batch = (
        plait.compact(load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")),
        batch_for(plain),
    )
    torch.testing.assert_close(model(**batch).loss, plain(**batch).loss)
    assert list(plait.savings(model).routes.values()) == ["flat"]
    assert plait.savings(model).computed < plait.savings(model).tokens


@pytest.mark.parametrize("compact_first", [False, True])
def test_qlora_gets_the_same_gradients(compact_first, tmp_path):
    import peft

    build("llama", hidden_size=128, intermediate_size=128, initializer_range=0.05).save_pretrained(tmp_path)

    def adapted(before, after):
        in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, device_map="cpu", quantization_config=in_4_bits
        )
        torch.manual_seed(0)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        return after(peft.get_peft_model(peft.prepare_model_for_kbit_training(before(model)), lora)).train()

    def same(model):
        return model

    plain, compact = adapted(same, same), adapted(*((plait.compact, same) if compact_first else (same, plait.compact)))
    actual, expected = (loss_and_gradients(model, model(**batch_for(plain)).loss) for model in (compact, plain))
    del actual["loss"], expected["loss"]
    assert relative_difference(actual, expected) < 0.03
    assert plait.savings(compact).computed < plait.savings(compact).tokens


def meanwhile(module, outer, inner):
    """Runs `outer`, and when that is inside `module`, `inner` in another thread. Gives the result of that."""
    results, forward = [], module.forward
    thread = threading.Thread(target=lambda: results.append(inner()))

    def pausing(*args, **kwargs):
        if thread.ident is None:
            thread.start()
            thread.join()
        return forward(*args, **kwargs)

    module.forward = pausing
    outer()
    return results[0]


def test_a_call_does_not_show_in_the_config_or_in_a_model_that_shares_it():
    model = build("llama")
    other, batch = transformers.LlamaForCausalLM(model.config).eval(), batch_for(model)
    expected = other(**batch).logits

    def inner():
        return model.config._attn_implementation, other(**batch).logits

    name, logits = meanwhile(plait.compact(model).model.layers[1].mlp, lambda: model(**batch), inner)
    assert name == "sdpa"
    assert torch.equal(logits, expected)


def test_another_thread_may_call_the_model_during_a_checkpointed_backward_pass():
    compact, plain = twins("llama")
    compact.train().gradient_checkpointing_enable()
    loss, ids = compact(**batch_for(plain)).loss, torch.tensor([[5, 6, 7]])
    logits = meanwhile(compact.model.layers[1].self_attn.q_proj, loss.backward, lambda: compact(ids).logits)
    torch.testing.assert_close(logits, plain(ids).logits)
