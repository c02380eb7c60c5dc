import pytest

torch = pytest.importorskip("torch")

from architectures import as_padded, assert_equal, batch_for, build, random_rows, without_labels
from tiny import torchrun
from tiny_models import loss_and_gradients
from torch.distributions import Categorical

import plait
from plait import ops


def several(logits, labels, teacher, ids):
    """Return a log-probability at a temperature, the entropy, a distillation loss and the top tokens."""
    log_probs = logits.log_softmax(1)
    warm = (logits / 2).log_softmax(1).gather(1, labels[:, None])[:, 0]
    distilled = -(teacher.softmax(1) * log_probs.gather(1, ids)).sum(1)
    return warm, Categorical(logits=logits).entropy(), distilled, logits.topk(3).indices


def label_log_prob(logits, labels):
    return logits.log_softmax(1).gather(1, labels[:, None])[:, 0]


def teacher_for(labels):
    generator = torch.Generator().manual_seed(0)
    teacher = torch.randn(*labels.shape, 4, generator=generator, requires_grad=True)
    return {"teacher": teacher, "ids": torch.randint(100, teacher.shape, generator=generator)}


def from_all_logits(model, batch, fn, shift=1, **values):
    """The oracle: `fn` on every position's logits at once, and zeros where there is no label."""
    labels = batch["labels"]
    logits = model(**without_labels(batch)).logits.roll(shift, 1).flatten(0, 1)
    results = fn(logits, labels.clamp(min=0).flatten(), **{name: each.flatten(0, 1) for name, each in values.items()})
    is_labelled = (labels != -100).flatten()
    return tuple((each.movedim(0, -1) * is_labelled).movedim(-1, 0).unflatten(0, labels.shape) for each in results)


def outcome(model, results, *others):
    """Return the results, and the gradients of their weighted sum for the model and for other tensors."""
    generator = torch.Generator().manual_seed(0)
    loss = sum((each * torch.rand(each.shape, generator=generator)).mean() for each in results if each.requires_grad)
    found = loss_and_gradients(model, loss)
    for number, each in enumerate(others):
        found[f"gradient {number}"], each.grad = each.grad, None
    return found | {f"result {number}": each.detach() for number, each in enumerate(results)}


def many_labels():
    """Return a batch with labels for three chunks."""
    return as_padded(torch.randint(5, 100, (140, 64), generator=torch.Generator().manual_seed(0)).tolist())


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(("kind", "head"), [("llama", "CausalLM"), ("bert", "MaskedLM"), ("t5", "Seq2SeqLM")])
def test_results_and_gradients_are_those_from_all_logits(kind, head, compact):
    model = build(kind, head)
    batch = batch_for(model)
    batch["labels"][:, ::3] = -100
    values = teacher_for(batch["labels"])
    expected = from_all_logits(model, batch, several, int(head == "CausalLM"), **values)
    expected = outcome(model, expected, values["teacher"])
    actual = ops.at_labels(plait.compact(model) if compact else model, batch, several, **values)
    assert [each.dtype for each in actual] == [torch.float32] * 3 + [torch.int64]
    assert_equal(outcome(model, actual, values["teacher"]), expected)


@pytest.mark.newest
@pytest.mark.parametrize("key", ["labels", "shift_labels"])
@pytest.mark.parametrize("layout", [{}, {"padding_side": "left"}, {"layout": "packed"}])
def test_a_streams_own_values_meet_their_labels_in_any_layout(layout, key):
    model, rows = build("llama"), random_rows()
    labels = [[-100, *row[1:]] if key == "labels" else [*row[1:], -100] for row in rows]
    records = [{"ids": row, "labels": own, "old": own} for row, own in zip(rows, labels, strict=True)]
    aligned = {key: "labels", "old": plait.Value("old", "float32")}
    stream = plait.Spec({"text": plait.Tokens("ids", aligned=aligned, **layout)}).collate(records).main
    expected = torch.cat([label_log_prob(model(row[None]).logits[0, :-1], row[1:]) for row in map(torch.tensor, rows)])

    def fn(logits, labels, old):
        return label_log_prob(logits, labels), old == labels

    log_probs, are_met = ops.at_labels(plait.compact(model), stream, fn, old=stream["old"])
    assert torch.equal(are_met, stream[key] != -100)
    torch.testing.assert_close(log_probs[are_met], expected, atol=1e-4, rtol=0)
    assert not plait.savings(model).unchanged


@pytest.mark.parametrize("as_function", [False, True])
def test_a_second_call_has_the_same_draws_parameters_and_values(as_function):
    model, batch, sizes, draws = build("llama"), many_labels(), [], []
    scale = torch.tensor(0.7, requires_grad=True)
    with torch.inference_mode():
        weights = torch.rand(batch["labels"].shape)

    def fn(logits, labels, weights):
        sizes.append(len(logits))
        draws.append(torch.rand(len(logits)))
        logits /= 2
        weights += 1
        return (label_log_prob(logits * scale, labels) * draws[-1] * weights,)

    called = (lambda **inputs: model(**inputs).logits) if as_function else model
    actual = outcome(model, ops.at_labels(called, batch, fn, weights=weights), scale)
    assert sizes == [4096, 4096, 488, 488, 4096]

    def oracle(logits, labels, factors):
        return (label_log_prob(logits / 2 * scale, labels) * factors,)

    factors = torch.zeros(weights.shape).masked_scatter(batch["labels"] != -100, torch.cat(draws[:3])) * (weights + 1)
    assert_equal(actual, outcome(model, from_all_logits(model, batch, oracle, factors=factors), scale))


def test_a_second_call_that_gives_other_results_is_refused():
    generator = torch.Generator()

    def fn(logits, _labels):
        return logits[:, 0] * torch.rand(len(logits), generator=generator)

    with pytest.raises(plait.Error, match="other results when the backward pass"):
        ops.at_labels(build("llama"), many_labels(), fn).sum().backward()


@pytest.mark.parametrize("autocast", [False, True])
def test_logits_of_half_precision_come_in_float32(autocast):
    model, batch = build("llama") if autocast else build("llama").bfloat16(), many_labels()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits = model(**without_labels(batch)).logits
        actual = ops.at_labels(model, batch, label_log_prob)
    assert (logits.dtype, actual.dtype) == (torch.bfloat16, torch.float32)
    expected = label_log_prob(logits[:, 1:-1].flatten(0, 1).float(), batch["labels"][:, 2:].flatten())
    assert (actual[:, 2:].flatten() - expected).abs().mean() < 1e-4
    actual.sum().backward()


def test_no_labels_give_zeros_of_the_right_shapes_that_reach_every_weight():
    model = build("llama")
    batch = batch_for(model)
    batch["labels"][:] = -100
    results = ops.at_labels(model, batch, several, **teacher_for(batch["labels"]))
    assert [each.shape[2:] for each in results] == [(), (), (), (3,)]
    found = outcome(model, results)
    assert len(found) == 5 + len(list(model.parameters()))
    assert not any(each.any() for each in found.values())


def test_a_tuple_keeps_its_names():
    model, batch = build("llama"), as_padded(random_rows())
    top = ops.at_labels(model, batch, lambda logits, _: logits.topk(2))
    assert torch.equal(top.indices[..., 0], ops.at_labels(model, batch, lambda logits, _: logits.argmax(1)))


def test_label_log_probs_takes_a_temperature():
    model, batch = build("llama"), as_padded(random_rows())
    [expected] = from_all_logits(model, batch, lambda logits, labels: (label_log_prob(logits / 0.6, labels),))
    torch.testing.assert_close(ops.label_log_probs(model, batch, temperature=0.6), expected, atol=1e-4, rtol=0)
    with pytest.raises(plait.Error, match="temperature must be above 0"):
        ops.label_log_probs(model, batch, temperature=0)


def test_a_model_without_free_keywords_is_spared_the_streams_values():
    class Strict(type(build("llama"))):
        def forward(self, input_ids, attention_mask, return_dict=True):
            return super().forward(input_ids, attention_mask, return_dict=return_dict)

    model, batch = Strict(build("llama").config), as_padded(random_rows())
    actual = ops.label_log_probs(model, batch | {"old": torch.ones(batch["labels"].shape)})
    assert torch.equal(actual, ops.label_log_probs(model, batch))


@pytest.mark.parametrize(
    ("fn", "values", "words"),
    [
        (lambda logits, _: logits.sum(), {}, "returned a scalar"),
        (lambda logits, _: logits[1:], {}, r"given 4096 labels and returned shape \[4095, 120\]"),
        (lambda logits, _: {"first": logits[:, 0]}, {}, "tuple of tensors, not a dict"),
        (lambda logits, _: (logits[:, 0], None), {}, "not a NoneType"),
        (lambda _, labels: labels[:, None] == labels, {}, "depend on the number of labels"),
        (None, {}, "fn must be a function"),
        (several, {"old": torch.ones(140)}, r"old has shape \[140\], but must start with .* \[140, 64\]"),
        (several, {"old": torch.ones(140, 63)}, "with no shift"),
        (several, {"temperature": 0.7}, "temperature must be a tensor"),
    ],
)
def test_misuse_is_refused(fn, values, words):
    with pytest.raises(plait.Error, match=words), torch.no_grad():
        ops.at_labels(build("llama"), many_labels(), fn, **values)


@pytest.mark.newest
def test_ranks_with_unlike_numbers_of_labels_or_none_get_the_gradient_of_one_process():
    torchrun("at_labels.py")


def test_a_temperature_holds_among_choices_too():
    model, batch = build("llama"), as_padded([[5, 6, 7]])
    entries = {"row": [0], "col": [1], "target": [7], "allowed": [7, 9], "allowed_sizes": [2]}
    choices = {key: torch.tensor(each) for key, each in entries.items()}
    expected = (model(**batch).logits[0, 1, [7, 9]] / 0.5).log_softmax(0)[0]
    torch.testing.assert_close(ops.label_log_probs(model, batch, choices=choices, temperature=0.5)[0, 2], expected)
