import random

import pytest

torch = pytest.importorskip("torch")

from tiny_models import HIDDEN, assert_same, loss_and_gradients, padded, tiny

import plait
from plait import ops


def group_of(records):
    """Each record is a list of (role, key)."""
    members = [(owner, role, key) for owner, record in enumerate(records) for role, key in record]
    owner, role, key = torch.tensor(members, dtype=torch.int64).view(-1, 3).T
    sizes = torch.tensor([len(record) for record in records], dtype=torch.int64)
    return {"sizes": sizes, "owner": owner, "role": role, "key": key}


def rows_of(values, stream):
    return [row[mask.bool()] for row, mask in zip(values, stream["attention_mask"], strict=True)]


def test_regroup_keeps_ragged_and_empty_groups_apart():
    values = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
    grouped, mask = ops.regroup(values, {"sizes": torch.tensor([2, 0, 1])}, fill=-1)
    assert grouped.tolist() == [[1, 2], [-1, -1], [3, -1]]
    assert mask.tolist() == [[True, True], [False, False], [True, False]]
    (grouped * torch.arange(6).view(3, 2)).sum().backward()
    assert values.grad.tolist() == [0, 1, 4]


@pytest.mark.parametrize("sizes", [[], [0, 0]])
def test_regroup_takes_no_members_at_all(sizes):
    grouped, mask = ops.regroup(torch.zeros(0, 4), {"sizes": torch.tensor(sizes, dtype=torch.int64)})
    assert (grouped.shape, mask.shape) == ((len(sizes), 0, 4), (len(sizes), 0))


def test_regroup_refuses_values_of_another_group():
    with pytest.raises(plait.Error, match="3 members, not 1"):
        ops.regroup(torch.zeros(1), {"sizes": torch.tensor([2, 1])})


def test_in_batch_targets_equal_a_search_through_every_member():
    rng = random.Random(0)
    for _ in range(200):
        records = [
            [(role, rng.randint(-2, 2)) for role in (0, 1) for _ in range(rng.randint(0, 2))]
            for _ in range(rng.randint(0, 4))
        ]
        members = [(owner, role, key) for owner, record in enumerate(records) for role, key in record]
        columns, false_negatives = ops.in_batch_targets(group_of(records), all_ranks=rng.random() < 0.5)
        assert false_negatives.shape == (len(records), len(members))
        for number, record in enumerate(records):
            column = next((place for place, member in enumerate(members) if member[:2] == (number, 0)), -100)
            expected = [(0, key) in record and place != column for place, (_, _, key) in enumerate(members)]
            assert (columns[number].item(), false_negatives[number].tolist()) == (column, expected)


def test_vectors_and_gradients_travel_from_selected_positions_to_placeholders():
    states = torch.arange(6.0).view(2, 3, 1).requires_grad_()
    embeddings = torch.zeros(1, 4, 1, dtype=torch.bfloat16, requires_grad=True)
    selected = {"row": torch.tensor([0, 1]), "col": torch.tensor([2, 1])}
    placeholders = {"row": torch.tensor([0, 0]), "col": torch.tensor([1, 3])}
    filled = ops.scatter_at(embeddings, placeholders, ops.gather_at(states, selected))
    assert filled.flatten().tolist() == [0, 2, 0, 4]
    filled.sum().backward()
    assert states.grad.flatten().tolist() == [0, 0, 1, 0, 1, 0]
    assert embeddings.grad.flatten().tolist() == [1, 0, 1, 0]


def test_one_vector_is_not_spread_over_several_placeholders():
    placeholders = {"row": torch.tensor([0, 0]), "col": torch.tensor([1, 3])}
    with pytest.raises(plait.Error, match=r"shape \[2, 8\], one for each position, not \[1, 8\]"):
        ops.scatter_at(torch.zeros(1, 4, 8), placeholders, torch.zeros(1, 8))


@pytest.mark.parametrize("left", [False, True])
def test_pooling_sees_only_real_tokens(left):
    stream, states = padded([2, 0, 4, 1], left=left), torch.randn(4, 4, 3)
    rows = [row if len(row) else torch.zeros(1, 3) for row in rows_of(states, stream)]
    assert_same(ops.pool(states, stream), torch.stack([row.mean(0) for row in rows]))
    assert_same(ops.pool(states, stream, by="first"), torch.stack([row[0] for row in rows]))
    assert_same(ops.pool(states, stream, by="last"), torch.stack([row[-1] for row in rows]))


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("length_penalty", [0, 0.6, 2])
def test_a_sequence_scores_its_tokens_from_the_second_on(left, length_penalty):
    stream, logits = padded([3, 0, 6, 1], left=left), torch.randn(4, 6, 100)
    expected = [
        sum((row[place - 1].log_softmax(0)[ids[place]] for place in range(1, len(ids))), torch.tensor(0.0))
        / max(len(ids) - 1, 1) ** length_penalty
        for row, ids in zip(rows_of(logits, stream), rows_of(stream["input_ids"], stream), strict=True)
    ]
    assert_same(ops.sequence_scores(logits, stream, length_penalty=length_penalty), torch.stack(expected))


def test_shifted_labels_and_a_decoders_labels_are_not_shifted_again():
    stream, logits = padded([3]), torch.randn(1, 3, 100)
    labels, expected = torch.tensor([[7, -100, 9]]), logits.log_softmax(2)[0, [0, 2], [7, 9]].mean(0, keepdim=True)
    assert_same(ops.sequence_scores(logits, stream | {"shift_labels": labels}), expected)
    assert_same(ops.sequence_scores(logits, stream | {"labels": labels, "decoder_input_ids": labels}), expected)


def test_scores_refuse_the_logits_of_another_stream():
    with pytest.raises(plait.Error, match=r"logits must have shape \[1, 3, size\]"):
        ops.sequence_scores(torch.zeros(1, 4, 100), padded([3]))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("sizes", [[2, 0, 5], [0, 0, 0]])
def test_a_ragged_prefix_gives_each_row_the_loss_and_gradients_it_has_alone(side, sizes):
    model, stream, sizes = tiny("gpt2"), padded([6, 3, 2], left=side == "left"), torch.tensor(sizes)
    stream["labels"] = stream["input_ids"].where(stream["attention_mask"].bool(), -100)
    model.prefix = torch.nn.Parameter(torch.randn(int(sizes.sum()), HIDDEN))
    embed = model.get_input_embeddings()

    losses = []
    for vectors, ids in zip(model.prefix.split(sizes.tolist()), rows_of(stream["input_ids"], stream), strict=True):
        logits = model(inputs_embeds=torch.cat([vectors, embed(ids)])[None]).logits[0, len(vectors) : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
    expected = loss_and_gradients(model, torch.cat(losses).mean())

    inputs = ops.prepend(model.prefix, sizes, embed(stream["input_ids"]), stream, padding_side=side)
    assert inputs["attention_mask"].shape == (3, max(sizes + torch.tensor([6, 3, 2])))
    assert_same(loss_and_gradients(model, model(**inputs).loss), expected)


@pytest.mark.parametrize(
    ("vectors", "sizes", "left", "message"),
    [(3, [3], False, "each of the 2 sequences"), (3, [1, 1], False, "sum of sizes"), (2, [1, 1], True, "='left'")],
)
def test_a_prefix_that_does_not_line_up_is_refused(vectors, sizes, left, message):
    with pytest.raises(plait.Error, match=message):
        ops.prepend(torch.zeros(vectors, 4), torch.tensor(sizes), torch.zeros(2, 3, 4), padded([3, 1], left=left))


def test_a_prefix_to_an_encoder_leaves_the_decoders_labels_alone():
    stream = padded([3, 1]) | {"labels": torch.tensor([[7, 8, 9], [7, -100, -100]])}
    arguments = torch.zeros(2, 4), torch.tensor([2, 0]), torch.zeros(2, 3, 4)
    inputs = ops.prepend(*arguments, stream | {"decoder_input_ids": stream["labels"]})
    assert inputs["attention_mask"].tolist() == [[1, 1, 1, 1, 1], [1, 0, 0, 0, 0]]
    assert inputs["labels"].tolist() == inputs["decoder_input_ids"].tolist() == [[7, 8, 9], [7, -100, -100]]
    with pytest.raises(plait.Error, match="add decoder_input_ids"):
        ops.prepend(*arguments, stream | {"labels": stream["labels"][:, :2]})


def test_a_filler_has_no_in_batch_target():
    spec = plait.recipes.retrieval("google-bert/bert-base-uncased")
    data = plait.prepare([{"query": "owls", "pos": ["They hunt."], "neg": ["Ice floats."]}], spec)
    [real], [filler] = (plait.Loader(data, batch_size=1, rank=rank, world_size=2) for rank in (0, 1))
    assert [ops.in_batch_targets(batch["passages"])[0].tolist() for batch in (real, filler)] == [[0], [-100]]


def test_labels_that_are_not_the_inputs_tokens_are_not_shifted_on_a_guess():
    stream = padded([4, 4])
    with pytest.raises(plait.Error, match="decoder"):
        ops.sequence_scores(torch.zeros(2, 4, 100), stream | {"labels": stream["input_ids"].flip(0)})


@pytest.mark.parametrize("classes", [["o", "b-per", "i-per"], ["O", "per-B", "per-I"]])
def test_entities_are_found_however_their_tags_are_marked(classes):
    offsets = torch.tensor([[[0, 3], [4, 7], [8, 11], [12, 15]]])
    found = ops.entities(torch.tensor([[1, 2, 1, 0]]), offsets, torch.tensor([[0, 1, 2, 3]]), classes)
    assert [(each.start, each.end, each.label) for each in found] == [(0, 7, "per"), (8, 11, "per")]
