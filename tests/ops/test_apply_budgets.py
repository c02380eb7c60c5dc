"""How `apply` keeps within memory and computes nothing twice."""

import random

import pytest

torch = pytest.importorskip("torch")

from architectures import assert_equal, batch_for, build
from tiny_models import assert_same, loss_and_gradients, padded, tiny

import plait
from plait import ops

LENGTHS = [9, 3, 20, 4, 19, 3, 12]


def noting(shapes):
    def fn(input_ids, attention_mask, **_):
        shapes.append(tuple(input_ids.shape))
        return input_ids * attention_mask

    return fn


def contrastive_step(model, stream, **options):
    vectors = ops.apply(lambda **part: model(**part).pooler_output, stream, **options)
    return loss_and_gradients(model, (vectors @ vectors.T).logsumexp(1).mean())


def test_no_call_passes_max_tokens_but_for_a_row_that_alone_does():
    rng = random.Random(0)
    for _ in range(200):
        stream = padded([rng.randint(1, 40) for _ in range(rng.randint(1, 30))], left=rng.random() < 0.5)
        shapes, most = [], rng.randint(10, 200)
        result = ops.apply(noting(shapes), stream, max_tokens=most, unique=rng.random() < 0.5)
        assert torch.equal(result, stream["input_ids"] * stream["attention_mask"])
        assert all(rows * width <= most or rows == 1 for rows, width in shapes)


@pytest.mark.parametrize(("lengths", "calls"), [([3, 5, 8, 6], 1), ([10] * 50 + [500] * 50, 2)])
def test_by_default_a_part_must_repay_its_call(lengths, calls):
    shapes = []
    ops.apply(noting(shapes), padded(lengths))
    assert len(shapes) == calls


def test_checkpointed_parts_get_the_same_gradients_under_dropout():
    model, results = tiny("bert").train(), []
    for checkpoint in (True, False):
        torch.manual_seed(0)
        results.append(contrastive_step(model, padded(LENGTHS), max_tokens=30, checkpoint=checkpoint))
    assert_same(*results)


def test_checkpointed_parts_keep_no_activations():
    def kept(**options):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda x: x):
            contrastive_step(tiny("bert"), padded(LENGTHS), max_tokens=30, **options)
        return sum(sizes)

    assert kept(checkpoint=True) < kept() / 20


def test_equal_rows_are_computed_once_and_each_adds_its_gradient():
    stream = {key: value[[0, 1, 0, 2, 1, 0]] for key, value in padded(LENGTHS).items()}
    model, shapes = tiny("bert"), []
    assert_same(contrastive_step(model, stream, unique=True), contrastive_step(model, stream, parts=1))
    ops.apply(noting(shapes), stream, unique=True, parts=1)
    ops.apply(noting(shapes), stream, unique=True, parts=1, per_row={"task": torch.tensor([0, 0, 1, 0, 0, 0])})
    assert [rows for rows, _ in shapes] == [3, 4]


def test_options_that_cannot_hold_are_refused():
    pack = plait.Spec({"text": plait.Tokens("ids", layout="packed")}).collate([{"ids": [5, 6]}]).main
    embeddings = {"inputs_embeds": torch.zeros(2, 3, 4, requires_grad=True), "attention_mask": torch.ones(2, 3)}
    for stream, options, message in [
        (padded(LENGTHS), {"parts": 2, "max_tokens": 9}, "Pass one of them"),
        (pack, {"max_tokens": 9}, "which a pack has joined"),
        (embeddings, {"unique": True}, "their own gradient"),
    ]:
        with pytest.raises(plait.Error, match=message):
            ops.apply(noting([]), stream, **options)


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_repeated_source_is_projected_once_for_all_its_candidates(kind, compact):
    from torch.utils.flop_counter import FlopCounterMode

    model, owner = build(kind, "Seq2SeqLM"), torch.tensor([0, 0, 0, 1, 1, 1, 1, 0, 3, 3])
    batch, results, operations = batch_for(model), [], []
    source = {key: batch.pop(key)[:4] for key in ("input_ids", "attention_mask")}
    model = plait.compact(model) if compact else model
    for repeat in (ops.repeat_rows, lambda values, owner: values[owner]):
        states = repeat(model.get_encoder()(**source).last_hidden_state, owner)
        with FlopCounterMode(display=False) as counter:
            loss = model(encoder_outputs=(states,), attention_mask=source["attention_mask"][owner], **batch).loss
        results.append(loss_and_gradients(model, loss))
        operations.append(counter.get_total_flops())
    assert_equal(*results)
    a_row = 2 * 2 * (2 * states.shape[1] * 32 * 32)  # keys and values in two layers
    assert operations[1] - operations[0] == (10 - 3) * a_row


def test_repeated_rows_that_were_changed_are_projected_each():
    layer, rows = torch.nn.Linear(3, 2), ops.repeat_rows(torch.randn(2, 4, 3), torch.tensor([0, 0, 1]))
    rows[1] += 1
    torch.testing.assert_close(layer(rows), layer(rows.clone()))
