"""A packed batch gives the loss and gradients of the padded one."""

import random

import pytest

torch = pytest.importorskip("torch")

from support import BERT, GPT2, sentence, tokenizer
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
