import itertools
import random
from typing import NamedTuple

import pytest

torch = pytest.importorskip("torch")

from support import BERT, tokenizer
from tiny_models import HIDDEN, assert_same, loss_and_gradients, padded, tiny

import plait
from plait import ops

LENGTHS = [9, 3, 20, 4, 19, 3, 12]


def shapes_called(stream, **options):
    shapes = []

    def note(input_ids, **_):
        shapes.append(tuple(input_ids.shape))
        return input_ids

    ops.apply(note, stream, **options)
    return shapes


def test_the_cut_leaves_the_least_padding_of_all_cuts():
    rng = random.Random(0)
    for _ in range(200):
        lengths, parts = [rng.randint(1, 30) for _ in range(rng.randint(1, 12))], rng.randint(1, 5)
        cuts = itertools.combinations_with_replacement(sorted(set(lengths)), parts - 1)
        least = min(sum(min(w for w in (*cut, max(lengths)) if w >= n) for n in lengths) for cut in cuts)
        shapes = shapes_called(padded(lengths), parts=parts)
        assert len(shapes) <= parts
        assert sum(rows * width for rows, width in shapes) == least


def test_rows_and_tokens_come_back_in_place_whatever_the_hidden_size():
    rng = random.Random(1)
    for _ in range(400):
        lengths, hidden = [rng.randint(0, 4) for _ in range(rng.randint(1, 5))], rng.randint(1, 5)
        stream = padded(lengths, left=rng.random() < 0.5, width=max(lengths) + rng.randint(1, 3))

        def fn(input_ids, attention_mask, position_ids=None, hidden=hidden):
            ids = input_ids * attention_mask
            states = ids[..., None] * torch.arange(1, hidden + 1)
            return states.sum(1), states, ids[:, :, None] * ids[:, None], ids[:, 1:] * ids[:, :-1], ids.sum(1)

        options = {"parts": rng.randint(1, 4), "pad_to_multiple_of": rng.choice([None, 2])}
        torch.testing.assert_close(ops.apply(fn, stream, **options), fn(**stream))


def test_widths_can_be_rounded_up():
    assert shapes_called(padded([3, 20, 9]), parts=3, pad_to_multiple_of=8) == [(1, 20), (1, 16), (1, 8)]


def test_left_padding_stays_where_no_positions_say_where_a_token_stands():
    model, stream = tiny("gpt2"), padded([2, 30], left=True)
    del stream["position_ids"]
    with pytest.warns(UserWarning, match="keeps the padding on the left"):
        last = ops.apply(lambda **part: model(**part).logits[:, -1], stream, parts=2)
    assert_same(last, model(**stream).logits[:, -1])


def test_a_hole_in_a_row_is_not_taken_for_padding():
    stream = {"input_ids": torch.tensor([[5, 0, 6, 0], [5, 6, 7, 8]])}
    stream["attention_mask"] = stream["input_ids"] > 0
    assert shapes_called(stream, parts=2) == [(1, 4), (1, 3)]


@pytest.mark.parametrize(("kind", "left"), [("bert", False), ("bert", True), ("roberta", False)])
def test_an_encoder_gets_the_padded_loss_and_gradients(kind, left):
    model, stream = tiny(kind), padded(LENGTHS, left=left)

    def embed(**part):
        return ops.pool(model(**part).last_hidden_state, part)

    def step(vectors):
        return loss_and_gradients(model, (vectors @ vectors.T).logsumexp(1) @ torch.linspace(0, 0.1, len(LENGTHS)))

    assert_same(step(ops.apply(embed, stream, parts=3)), step(embed(**stream)))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_decoder_gets_the_padded_loss_and_gradients(kind, left):
    model, stream = tiny(kind), padded(LENGTHS, left=left)
    stream["labels"] = stream["input_ids"].where(
        stream["attention_mask"].cumsum(1) * stream["attention_mask"] > 1, -100
    )

    def score(labels, **part):
        return ops.sequence_scores(model(**part).logits, part | {"labels": labels}, length_penalty=0)

    loss = -ops.apply(score, stream, parts=3).sum() / (stream["labels"] != -100).sum()
    assert_same(loss_and_gradients(model, loss), loss_and_gradients(model, model(**stream).loss))


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_candidates_share_their_source_and_get_the_padded_loss_and_gradients(kind):
    model, source, candidates = tiny(kind), padded([12, 7], seed=1), padded(LENGTHS)
    owner = torch.tensor([0, 0, 0, 1, 1, 1, 1])

    def score(states, mask, **part):
        decoder = {f"decoder_{key}": value for key, value in part.items()}
        return ops.sequence_scores(model(encoder_outputs=(states,), attention_mask=mask, **decoder).logits, part)

    def shared():
        states = model.get_encoder()(**source).last_hidden_state
        return {"states": states[owner], "mask": source["attention_mask"][owner]}

    weights = torch.linspace(-1, 1, len(owner))
    expected = loss_and_gradients(model, score(**candidates, **shared()) @ weights)
    assert_same(loss_and_gradients(model, ops.apply(score, candidates, per_row=shared()) @ weights), expected)


@pytest.mark.parametrize("with_decoder_inputs", [False, True])
def test_a_target_as_wide_as_its_source_is_not_trimmed_with_it(with_decoder_inputs):
    model, stream = tiny("t5"), padded([6, 2])
    stream["labels"] = torch.tensor([[7, 8, -100, -100, -100, -100], [7, 8, 9, 10, 11, 12]])
    if with_decoder_inputs:
        stream["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(stream["labels"])
    assert_same(ops.apply(lambda **part: model(**part).logits, stream), model(**stream).logits)


def test_a_model_output_keeps_its_class_and_loses_its_cache():
    model, stream = tiny("gpt2"), padded(LENGTHS)
    real = stream["attention_mask"].bool()
    actual = ops.apply(model, stream | {"output_hidden_states": True})
    expected = model(**stream, output_hidden_states=True)
    assert type(actual) is type(expected)
    assert_same(actual.logits[real], expected.logits[real])
    assert_same([layer[real] for layer in actual.hidden_states], [layer[real] for layer in expected.hidden_states])


def test_named_tuples_lists_mappings_and_none_keep_their_structure():
    class Pair(NamedTuple):
        lengths: object
        rest: object

    result = ops.apply(lambda attention_mask, **_: Pair(attention_mask.sum(1), [{"none": None}]), padded(LENGTHS))
    assert (result.lengths.tolist(), result.rest) == (LENGTHS, [{"none": None}])


def test_a_tokenizers_own_batch_works():
    model = tiny("bert", len(tokenizer(BERT)))
    stream = tokenizer(BERT)(["owls", "owls hunt at night", "boats drift"], padding=True, return_tensors="pt")
    assert_same(ops.apply(model, stream).pooler_output, model(**stream).pooler_output)


@pytest.mark.parametrize("width", [0, 5])
def test_zero_rows_give_empty_results_and_zero_gradients(width):
    model, shift = tiny("bert"), torch.zeros(0, HIDDEN, requires_grad=True)

    def fn(shift, **part):
        output = model(**part)
        return output.last_hidden_state, output.pooler_output + shift

    states, pooled = ops.apply(fn, padded([], width=width), per_row={"shift": shift})
    assert (states.shape, pooled.shape) == ((0, width, HIDDEN), (0, HIDDEN))
    pooled.sum().backward()
    assert shift.grad is not None
    assert all(parameter.grad.eq(0).all() for parameter in model.parameters())


def test_autocast_keeps_its_dtype():
    model, stream = tiny("llama"), padded(LENGTHS)
    real = stream["attention_mask"].bool()
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = ops.apply(model, stream).logits, model(**stream).logits
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual[real], expected[real], atol=0.1, rtol=0.05)


@pytest.mark.parametrize(
    ("fn", "extra", "options", "message"),
    [
        (lambda input_ids, **_: {"loss": input_ids.sum()}, {}, {}, r"result\['loss'\] must have one entry a row"),
        (lambda input_ids, **_: input_ids[:, ::2], {}, {"parts": 3}, "keep its size or follow the width"),
        (lambda **_: "text", {}, {}, "cannot be joined"),
        (dict, {"attention_mask": None}, {}, "must have an attention_mask"),
        (dict, {"attention_mask": [[1]]}, {}, "return_tensors='pt'"),
        (dict, {"choices": {}}, {}, "batch.main"),
        (dict, {"features": torch.zeros(7, 2)}, {}, "per_row="),
        (dict, {}, {"per_row": {"states": torch.zeros(2)}}, "each of the 7 rows"),
        (dict, {}, {"per_row": {"input_ids": torch.zeros(7)}}, "another name"),
        (dict, {}, {"parts": 0}, "parts must be"),
    ],
)
def test_what_cannot_be_split_or_joined_is_refused(fn, extra, options, message):
    with pytest.raises(plait.Error, match=message):
        ops.apply(fn, padded(LENGTHS) | extra, **options)
