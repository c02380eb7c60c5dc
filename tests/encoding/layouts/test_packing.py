import copy
import random
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

import transformers
from support import BERT, GPT2, ROBERTA, sentence, tokenizer
from tiny_models import HIDDEN, assert_same, loss_and_gradients, tiny

import plait
from plait import Chunks, Group, Packed, Positions, Slot, Spec, Take, Text, Tokens, ops

pytestmark = pytest.mark.newest  # the models of transformers 4.46 take no packs

LENGTHS = [9, 3, 20, 2, 12]


def token_records(lengths=LENGTHS, seed=0):
    rng = random.Random(seed)
    return [{"input_ids": [rng.randrange(5, 100) for _ in range(length)]} for length in lengths]


def token_spec(*, labelled=False, **options):
    aligned = {"labels": "input_ids"} if labelled else {}
    return Spec({"lm": Tokens("input_ids", pad_id=1, aligned=aligned, **options)}, main="lm")


def text_records(count=4):
    rng = random.Random(0)
    return [
        {"context": sentence(rng, 1, 30), "question": sentence(rng), "answer": rng.choice(["no", "yes indeed"])}
        for _ in range(count)
    ]


ENCODERS = {
    "bert": {"layout": "packed"},
    "roberta": {"layout": "packed", "first_position": 2},
    "distilbert": {"layout": Packed(mask="full")},
    "mpnet": {"layout": Packed(mask="full"), "first_position": 2},
    "modernbert": {"layout": Packed(mask="full", window=4)},
}
TAILS = [{}, {"pad_to_multiple_of": 16}, {"width": 128}]


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("kind", ENCODERS)
def test_a_packed_encoder_gets_the_padded_loss_and_gradients(kind, tail):
    model = tiny(kind)

    def step(**options):
        def embed(**part):
            return ops.pool(model(**part).last_hidden_state, part)

        vectors = ops.apply(embed, token_spec(**options).collate(token_records()).main, parts=1)
        return loss_and_gradients(model, (vectors @ vectors.T).logsumexp(1) @ torch.linspace(0, 0.1, len(LENGTHS)))

    assert_same(step(**ENCODERS[kind], **tail), step())


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("layout", ["packed", Packed(mask="causal"), Packed(max_rows=8)])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_packed_decoder_gets_the_padded_loss_and_gradients(kind, layout, tail):
    model = tiny(kind)

    def step(**options):
        return loss_and_gradients(model, model(**token_spec(labelled=True, **options).collate(token_records())).loss)

    assert_same(step(layout=layout, **tail), step())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_packing_does_not_leak_and_a_first_token_is_no_target(attention):
    model, records = tiny("llama", attn_implementation=attention), token_records([4, 3])
    batch = token_spec(labelled=True, layout="packed").collate(records)
    first, second = (record["input_ids"] for record in records)
    assert batch["labels"].tolist() == [[-100, *first[1:], -100, *second[1:]]]
    alone = torch.cat([model(torch.tensor([ids])).logits for ids in (first, second)], 1)
    assert_same(model(**batch).logits, alone)


@pytest.mark.parametrize("labelled", [False, True])
def test_sequence_scores_and_pooling_stop_at_a_packs_bounds(labelled):
    model = tiny("gpt2")

    def results(**options):
        stream = token_spec(labelled=labelled, **options).collate(token_records()).main
        logits = model(**stream).logits
        return [ops.sequence_scores(logits, stream), *(ops.pool(logits, stream, by=by) for by in ("first", "last"))]

    assert_same(results(layout=Packed(max_rows=7), width=64), results())


def test_a_prefix_goes_before_each_sequence_of_a_pack():
    model, sizes = tiny("gpt2"), torch.tensor([2, 0, 1, 7, 3])
    model.prefix = torch.nn.Parameter(torch.randn(13, HIDDEN))

    def step(**options):
        stream = token_spec(labelled=True, **options).collate(token_records()).main
        inputs = ops.prepend(model.prefix, sizes, model.get_input_embeddings()(stream["input_ids"]), stream)
        return loss_and_gradients(model, model(**inputs).loss)

    assert_same(step(layout="packed", width=64), step())
    with pytest.raises(plait.Error, match="cannot grow the mask"):
        step(layout=Packed(mask="causal"))


def test_labels_positions_placeholders_and_choices_follow_a_pack():
    model = tiny("gpt2", len(tokenizer(GPT2)))
    records = [record | {"span": [[0, 2]]} for record in text_records()]
    slots = {
        "context": Slot(chunks=Chunks(tokenizer(BERT), size=8, ratio=2)),
        "answer": Slot(choices=["no", "yes indeed"]),
    }

    def results(**options):
        lm = Text("{context} Q: {question} A: {answer}", tokenizer(GPT2), slots=slots, add_eos=True, **options)
        batch = Spec({"lm": lm, "span": Positions("span", "lm", slot="question")}, main="lm").collate(records)
        inputs = dict(batch.main)
        vectors = ops.gather_at(batch["chunks"]["text"]["input_ids"], batch["chunks"]["selected"])
        vectors = (vectors[:, None] * torch.arange(HIDDEN)).sin()
        embeddings = ops.scatter_at(
            model.get_input_embeddings()(inputs.pop("input_ids")), batch["placeholders"], vectors
        )
        output = model(inputs_embeds=embeddings, **inputs)
        return (
            output.loss,
            ops.gather_at(output.logits, batch["span"]),
            ops.answer_log_probs(output.logits, batch["choices"]),
        )

    expected = results()
    assert_same(results(layout="packed", pad_to_multiple_of=8), expected)
    assert_same(results(padding_side="left"), expected)


@pytest.mark.parametrize("layout", ["packed", Packed(mask="full"), "padded"])
def test_a_group_with_no_members_goes_through_apply(layout):
    model = tiny("bert", len(tokenizer(BERT)))
    spec = Spec(
        {"notes": Group([Take("notes", optional=True)], {"text": Text("{text}", tokenizer(BERT), layout=layout)})}
    )
    stream = spec.collate([{"notes": []}])["notes"]["text"]

    def embed(**part):
        states = model(**part).last_hidden_state
        return states, ops.pool(states, part)

    states, vectors = ops.apply(embed, stream)
    assert (states.shape, vectors.shape) == ((*stream["input_ids"].shape, HIDDEN), (0, HIDDEN))
    vectors.sum().backward()
    assert model.get_input_embeddings().weight.grad.eq(0).all()


def compilations(spec, **batching):
    graphs = []

    def eager(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model, counts = torch.compile(tiny("llama", num_hidden_layers=1), backend=eager, dynamic=False), []
    data = plait.prepare(token_records([9, 3, 20, 2, 12, 30, 4, 4, 17]), spec)
    for batch in plait.Loader(data, **batching):
        model(**batch)
        counts.append(len(graphs))
    return counts


def test_fixed_shapes_compile_once():
    fixed = compilations(token_spec(labelled=True, layout=Packed(max_rows=4), width=32), max_tokens=32)
    assert len(fixed) > 2
    assert 0 < fixed[0] == fixed[-1]
    varying = compilations(token_spec(labelled=True, layout="packed"), batch_size=5)
    assert varying[0] < varying[-1]


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_check_packing_passes_models_that_keep_sequences_apart(kind):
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
def test_check_packing_names_the_cure_that_works(kind, cure):
    model = tiny(kind, initializer_range=0.02)
    check = plait.check_packing(model, token_spec(layout="packed"))
    assert not check
    assert cure in str(check)
    assert plait.check_packing(model, token_spec(**check.options), token_records())


@pytest.mark.parametrize("kind", ["deberta-v2", "bloom", "bart", "t5"])
def test_check_packing_sends_models_with_no_cure_to_padding(kind):
    check = plait.check_packing(tiny(kind), token_spec(layout="packed"))
    assert not check
    assert "layout='padded'" in str(check)


def test_check_packing_catches_a_mask_that_lets_a_decoder_look_ahead():
    check = plait.check_packing(tiny("llama"), token_spec(layout=Packed(mask="full")))
    assert (bool(check), check.options) == (False, {"layout": Packed()})


def test_check_packing_allows_for_half_precision_and_still_sees_a_leak():
    assert plait.check_packing(tiny("llama").bfloat16(), token_spec(layout="packed"))
    assert not plait.check_packing(tiny("distilbert").bfloat16(), token_spec(layout="packed"))


def test_check_packing_takes_a_groups_stream_from_records():
    model = tiny("roberta", len(tokenizer(ROBERTA)))
    spec = plait.recipes.retrieval(tokenizer(ROBERTA), layout="packed")
    records = [{"query": "owls", "pos": ["owls hunt at night"], "neg": ["rivers freeze", "quiet boats drift past"]}]
    assert plait.check_packing(model, spec, records, stream="passages.text")
    with pytest.raises(plait.SpecError, match="two sequences"):
        plait.check_packing(model, spec, records, stream="query")
    with pytest.raises(plait.SpecError, match=r"nearest is 'passages\.text'"):
        plait.check_packing(model, spec, stream="passages")


def test_check_packing_refuses_a_head_that_pools_the_whole_row():
    model = transformers.BertForSequenceClassification(tiny("bert").config)
    with pytest.raises(plait.Error, match="base_model"):
        plait.check_packing(model, token_spec(layout="packed"))


def test_check_packing_leaves_the_model_as_it_found_it():
    model = tiny("distilbert").train()
    model.embeddings.eval()
    modes, weights = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())
    randomness = torch.get_rng_state()
    assert plait.check_packing(model, token_spec(layout=Packed(mask="full")))
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), randomness)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


def test_check_packing_sees_a_leak_that_is_smaller_than_half_precisions_rounding():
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


def test_check_packing_tries_no_mask_under_flash_attention():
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
