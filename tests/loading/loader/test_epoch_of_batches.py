"""`batch.info.epoch`, wherever batches come from."""

import copy
import pickle

import pytest
from support import write_jsonl

import plait

SPEC = plait.Spec({"x": plait.Tokens("ids")})
RECORDS = [{"ids": [number] * (1 + number % 3)} for number in range(9)]


@pytest.fixture(params=["store", "mix", "separate mix", "streaming file", "streaming store", "streaming mix"])
def data(request, tmp_path):
    path = write_jsonl(tmp_path / "train.jsonl", RECORDS)
    store, streaming = plait.prepare(path, SPEC, out=tmp_path / "store"), plait.prepare(path, SPEC, streaming=True)
    weights = {"a": 1, "b": 3}  # so that "b" is in a later lap than the epoch
    return {
        "store": lambda: store,
        "mix": lambda: plait.mix({"a": store, "b": store.select([0, 1])}, weights=weights),
        "separate mix": lambda: plait.mix({"a": store, "b": store.select([0, 1])}, weights=weights, separate=True),
        "streaming file": lambda: streaming,
        "streaming store": lambda: plait.load(tmp_path / "store", streaming=True),
        "streaming mix": lambda: plait.mix({"a": streaming, "b": streaming}, weights=weights),
    }[request.param]()


@pytest.mark.parametrize("delivery", [{}, {"num_workers": 1, "prefetch": 2}])
def test_each_pass_names_its_epoch_also_after_resuming(data, delivery):
    loader, resumed = (plait.Loader(data, batch_size=2, return_tensors="np", **delivery) for _ in range(2))
    assert [{batch.info.epoch for batch in loader} for _ in range(2)] == [{0}, {1}]
    for _ in zip(range(2), loader, strict=False):
        state = loader.state_dict()
    resumed.load_state_dict(state)
    assert [{batch.info.epoch for batch in resumed} for _ in range(2)] == [{2}, {3}]


def test_a_filler_and_an_older_pass_keep_theirs():
    loader = plait.Loader(plait.prepare(RECORDS[:3], SPEC), batch_size=1, rank=1, world_size=2, return_tensors="np")
    loader.set_epoch(4)
    older = iter(loader)
    first = next(older)
    loader.set_epoch(7)
    assert sorted((batch.info.filler, batch.info.epoch) for batch in (first, *older)) == [(False, 4), (True, 4)]


def test_batches_from_records_have_the_epoch_that_was_given():
    assert SPEC.collate(RECORDS, return_tensors="np").info.epoch == 0
    batch = SPEC.collate(RECORDS, epoch=3, return_tensors="np")
    assert [each.info.epoch for each in (batch, pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch))] == [3] * 3
    [filler] = plait.micro_batches(RECORDS[:1], SPEC, max_tokens=8, rank=1, world_size=2, epoch=5, return_tensors="np")
    assert (filler.info.filler, filler.info.epoch) == (True, 5)


def test_it_survives_moving_and_rebuilding():
    pytest.importorskip("torch")
    batch = SPEC.collate(RECORDS, epoch=3)
    assert batch.to("cpu").info.epoch == type(batch)(dict(batch)).info.epoch == 3


@pytest.mark.newest
def test_the_trainers_loss_sees_it(data, tmp_path):
    pytest.importorskip("torch")
    from tiny import arguments, language_model

    seen = []

    def loss_fn(model, batch):
        seen.append(batch.info.epoch)
        return model(**batch.main).logits.mean()

    args = arguments(tmp_path, per_device_train_batch_size=64, max_steps=6)
    plait.integrations.Trainer(language_model(), args, train_dataset=data, loss_fn=loss_fn).train()
    loader = plait.Loader(data, batch_size=64, seed=args.seed)
    assert seen == [epoch for epoch in range(6) for _ in loader][:6]


@pytest.mark.newest
@pytest.mark.parametrize("mixed", [False, True])
def test_the_batches_for_sentence_transformers_have_it(mixed):
    pytest.importorskip("sentence_transformers")
    from plait.integrations.sentence_transformers import Records, Sampler

    data = plait.prepare(RECORDS, SPEC)
    records = Records(plait.mix({"a": data}, size=30) if mixed else data)
    sampler = Sampler(records, batch_size=4)
    sampler.set_epoch(2)
    assert {records.__getitems__(keys).info.epoch for keys in sampler} == {2}
