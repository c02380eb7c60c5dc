import random

import numpy as np
import pytest
from support import BERT, GPT2, T5, plain, sentence, tokenizer
from trees import distinct, gradient, gradient_row_by_row, grown, policy_loss, rollouts, rows_in

import plait


def language(**layout):
    return plait.Spec({"text": plait.Tokens("ids", aligned={"labels": "ids"}, **layout)}, main="text")


def on_ranks(records, spec, world_size, **options):
    options = {"return_tensors": "np", "world_size": world_size, **options}
    return [plait.micro_batches(records, spec, rank=rank, **options) for rank in range(world_size)]


@pytest.mark.parametrize("seed", range(60))
def test_every_record_is_in_one_batch_within_the_budget_and_all_ranks_have_as_many(seed):
    rng = random.Random(seed)
    rows = grown(rng, rng.choice([1, 2, 7, 40, 150]))
    budget, world_size = max(map(len, rows)) + rng.choice([0, 3, 50, 5000]), rng.choice([1, 2, 3, 8])
    count, spec = rng.choice(["distinct", "distinct", "padded"]), language(layout=rng.choice(["padded", "packed"]))
    ranks = on_ranks([{"ids": row} for row in rows], spec, world_size, max_tokens=budget, count=count)

    assert len(set(map(len, ranks))) == 1
    batches = [batch for batches in ranks for batch in batches]
    real = [batch for batch in batches if not batch.info.filler]
    assert len(real) == min(len(batches), len(rows))
    assert sorted(record for batch in real for record in batch.info.records) == list(range(len(rows)))
    for batch in real:
        assert rows_in(batch) == [rows[record] for record in batch.info.records]
        assert (distinct(rows_in(batch)) if count == "distinct" else batch["input_ids"].size) <= budget
    assert all((batch["labels"] == -100).all() for batch in batches if batch.info.filler)
    assert {batch.info.targets for batch in batches} == {sum(len(row) - 1 for row in rows)}
    if count == "distinct" and distinct(rows) <= budget:
        assert len(ranks[0]) == 1


def test_ranks_get_even_costs_and_a_prompts_rollouts_stay_together():
    rng = random.Random(0)

    def tokens(least, most):
        return [rng.randrange(50_000) for _ in range(rng.randint(least, most))]

    rows = [prompt + tokens(5, 30) for prompt in [tokens(80, 120) for _ in range(96)] for _ in range(4)]
    rng.shuffle(rows)
    ranks = on_ranks([{"ids": row} for row in rows], language(), 4, max_tokens=2400)
    costs = np.array([[distinct(rows_in(batch)) for batch in batches] for batches in ranks])
    assert costs.shape == (4, 2)
    assert costs.sum() <= 1.02 * distinct(rows)
    assert costs.max(axis=0).sum() <= 1.06 * distinct(rows) / 4


def texts(rng):
    return {"source": sentence(rng), "target": sentence(rng)}


def pair(rng):
    return {"prompt": sentence(rng), "chosen": " yes " + sentence(rng), "rejected": " no " + sentence(rng)}


def labels_anywhere(batch):
    inner = sum(labels_anywhere(value) for value in batch.values() if isinstance(value, dict))
    return inner + sum(int((batch[key] != -100).sum()) for key in ("labels", "shift_labels") if key in batch)


KINDS = {
    "an encoder-decoder": (lambda: plait.recipes.seq2seq(tokenizer(T5)), texts),
    "pairs": (lambda: plait.recipes.preference(tokenizer(GPT2)), pair),
    "windows": (
        lambda: plait.recipes.pretraining(tokenizer(GPT2), max_length=8, overlap=2, layout="packed"),
        lambda rng: {"text": sentence(rng, 1, 30)},
    ),
    "shifted labels": (
        lambda: plait.Spec({"x": plait.Text("{source}", tokenizer(GPT2), supervise=True, shift=True)}, main="x"),
        lambda rng: {"source": sentence(rng, 2)},
    ),
    "masks": (lambda: plait.recipes.masked_lm(tokenizer(BERT), rate=0.4), lambda rng: {"text": sentence(rng)}),
    "classes": (
        lambda: plait.Spec(
            {"x": plait.Text("{source}", tokenizer(BERT)), "labels": plait.Value("n", "int64", optional=True)}, main="x"
        ),
        lambda rng: {"source": sentence(rng), "n": rng.choice([None, 0, 1, 2])},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_targets_are_the_labels_of_all_batches(kind):
    make_spec, make_record = KINDS[kind]
    rng = random.Random(0)
    ranks = on_ranks([make_record(rng) for _ in range(25)], make_spec(), 3, max_tokens=120, epoch=2, seed=5)
    batches = [batch for batches in ranks for batch in batches]
    assert {batch.info.targets for batch in batches} == {sum(map(labels_anywhere, batches))}


def test_a_batch_is_the_one_that_collate_gives_and_no_file_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    records, spec = rollouts(0, 30), plait.recipes.rollouts(values=["advantage"])
    for batch in plait.micro_batches(iter(records), spec, max_tokens=80, return_tensors="np"):
        own = [records[place] for place in batch.info.records]
        assert plain(batch) == plain(spec.collate(own, return_tensors="np"))
    assert not list(tmp_path.iterdir())


def test_a_source_mends_records_as_a_cure_says():
    records = [{"prompt_ids": [1], "completion_ids": [2, 3], "sampling_mask": [[2], [3]]}]
    with pytest.raises(plait.RecordError, match=r"Source\(drop="):
        on_ranks(records, plait.recipes.rollouts(), 1, max_tokens=9)
    [[batch]] = on_ranks(plait.Source(records, drop=["sampling_mask"]), plait.recipes.rollouts(), 1, max_tokens=9)
    assert batch["labels"].tolist() == [[-100, 2, 3]]


def test_no_records_give_no_batches():
    assert on_ranks([], language(), 2, max_tokens=9) == [[], []]


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([{"ids": [1]}, {"ids": [1] * 10}], {}, "Record 1 .* alone is over max_tokens=9"),
        ([{"ids": [1]}, {"ids": "text"}], {}, "record 1"),
        ({"ids": [[1]]}, {}, "a dict for each record"),
        ([{"ids": [1]}], {"own": True, "rank": 0, "world_size": 2}, "torch.distributed has not started"),
        ([{"ids": [1]}], {"rank": 2, "world_size": 2}, "rank must be below"),
    ],
)
def test_what_cannot_be_batched_is_refused(records, options, message):
    with pytest.raises(plait.Error, match=message):
        plait.micro_batches(records, language(), max_tokens=9, return_tensors="np", **options)


@pytest.mark.parametrize(("kind", "rounds"), [("llama", 12), ("lfm2", 4), ("qwen3_5_text", 2)])
def test_the_summed_gradient_is_that_of_one_row_at_a_time(kind, rounds):
    torch = pytest.importorskip("torch")
    from architectures import twins

    hybrids = {"lfm2": ["conv", "full_attention"], "qwen3_5_text": ["linear_attention", "full_attention"]}
    model, stock = twins(kind, **({"layer_types": hybrids[kind]} if kind in hybrids else {}))
    for seed in range(rounds):
        rng = random.Random(seed)
        records = rollouts(seed, rng.choice([3, 8, 14]))
        budget = max(len(record["input_ids"]) for record in records) + rng.choice([0, 20, 500])
        spec = plait.recipes.rollouts(values=["advantage"], layout=rng.choice(["padded", "packed"]))
        for batches in on_ranks(records, spec, rng.choice([1, 2, 5]), max_tokens=budget, return_tensors="pt"):
            for batch in batches:
                (policy_loss(model, batch) / batch.to("cpu").info.targets).backward()
        torch.testing.assert_close(gradient(model), gradient_row_by_row(stock, records), rtol=1e-3, atol=2e-5)


def test_two_ranks_under_ddp_get_that_gradient_with_all_records_or_with_their_own(tmp_path):
    torch = pytest.importorskip("torch")
    from architectures import build
    from tiny import torchrun

    torchrun("update.py", tmp_path)
    for rank in range(2):
        found = torch.load(tmp_path / f"{rank}.pt")
        assert len(found["gradients"]) == 6
        for (count, *_), actual in found["gradients"].items():
            expected = gradient_row_by_row(build("llama"), rollouts(1, count))
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5)
        assert "own=True" in found["without own"]
        assert "record 0" in found["error"]
        assert found["error"].startswith("Rank 1") == (rank == 0)
