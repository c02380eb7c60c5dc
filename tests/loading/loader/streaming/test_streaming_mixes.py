"""Mixes of streaming datasets keep to their shares, from any step on."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
from shards import DATASET, PACKED, SPEC, all_ids, flat, ids_of, loader_of, streamed, through_json, write_shards

import plait

SIZES = {"web": [4000] * 3, "books": [600, 200], "tiny": [37]}
LENGTHS = {"web": (1, 12), "books": (20, 30), "tiny": (1, 30)}
WEIGHTS = {"web": 6, "books": 3, "tiny": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    for number, (name, sizes) in enumerate(SIZES.items()):
        write_shards(folder / name, sizes, first=number * DATASET, lengths=LENGTHS[name])
    return folder


def mixed(folder, spec=SPEC, **options):
    return plait.mix({name: streamed(folder / name, spec, 8000) for name in SIZES}, **options)


def endless(loader):
    while True:
        yield from loader


def amounts(batches, by):
    """Return how much each batch has of each dataset."""
    found = []
    for batch in batches:
        lengths = np.diff(batch["cu_seq_lens_q"]) if "cu_seq_lens_q" in batch else batch["attention_mask"].sum(1)
        assert [list(SIZES)[each // DATASET] for each in batch["id"].tolist()] == batch.info.datasets
        found.append(np.bincount(batch["id"] // DATASET, lengths if by == "tokens" else None, len(SIZES)))
    return np.array(found)


@pytest.mark.parametrize("by", ["records", "tokens"])
@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(
    ("spec", "size"), [(SPEC, {"batch_size": 4}), (SPEC, {"max_tokens": 120}), (PACKED, {"max_tokens": 120})]
)
def test_shares_hold_over_any_thousand_batches(folder, by, separate, spec, size):
    loader = loader_of(mixed(folder, spec, weights=WEIGHTS, by=by, separate=separate), **size)
    own = amounts(islice(endless(loader), 2500), by)
    assert not separate or ((own > 0).sum(1) == 1).all()
    sums = np.vstack([np.zeros(3), own.cumsum(0)])
    windows = sums[1000:] - sums[:-1000]
    most = 0.01 if by == "records" and "max_tokens" in size else 0.005  # one batch may hold 120 records
    assert np.abs(windows / windows.sum(1, keepdims=True) - [0.6, 0.3, 0.1]).max() < most


def test_weights_change_at_their_step(folder):
    weights = {0: {"web": 1, "books": 0, "tiny": 0}, 333: {"web": 0, "books": 1, "tiny": 1}}
    own = amounts(islice(endless(loader_of(mixed(folder, weights=weights), batch_size=4)), 1333), "records")
    assert own[:333].sum(0).tolist() == [333 * 4, 0, 0]
    assert own[333:].sum(0) == pytest.approx([0, 2000, 2000], abs=2)


def test_weights_may_change_with_the_epoch(folder):
    weights = [{"web": 1, "books": 0, "tiny": 0}, {"web": 0, "books": 1, "tiny": 0}]
    loader = loader_of(mixed(folder, weights=weights, size=400), batch_size=4)
    assert [amounts(loader, "records").sum(0).tolist() for _ in range(3)] == [[400, 0, 0], [0, 400, 0], [0, 400, 0]]


def test_an_epoch_lasts_until_each_dataset_is_through_and_a_small_one_repeats_evenly(folder):
    batches = ids_of(loader_of(mixed(folder, weights=WEIGHTS), batch_size=4))
    counts = Counter(flat(batches))
    web, books, tiny = (
        [counts[each] for each in all_ids(sizes, n * DATASET)] for n, sizes in enumerate(SIZES.values())
    )
    assert min(web) == 1
    assert sum(web) < len(web) + 4
    assert max(books) - min(books) <= 1
    assert max(tiny) - min(tiny) <= 1


def test_a_large_dataset_goes_on_in_the_next_epoch(folder):
    loader = loader_of(mixed(folder, weights=WEIGHTS, size=2000), batch_size=4)
    web = []
    for epoch in range(4):
        loader.set_epoch(epoch)
        ids = flat(ids_of(loader))
        assert len(ids) == 2000
        web += [each for each in ids if each < DATASET]
        state = through_json(loader.state_dict())
        loader = loader_of(mixed(folder, weights=WEIGHTS, size=2000), batch_size=4)
        loader.load_state_dict(state)
    assert len(set(web)) == len(web) == pytest.approx(4800, abs=3)


@pytest.mark.parametrize("separate", [False, True])
def test_without_weights_each_record_comes_once_and_all_datasets_end_together(folder, separate):
    ids = flat(ids_of(loader_of(mixed(folder, separate=separate), batch_size=4)))
    assert sorted(ids) == flat(all_ids(sizes, n * DATASET) for n, sizes in enumerate(SIZES.values()))
    quarters = [np.count_nonzero(part // DATASET == 1) for part in np.array_split(np.array(ids), 4)]
    assert quarters == pytest.approx([200] * 4, rel=0.2)


def test_unlike_specs_get_separate_batches_of_their_own_sizes(folder):
    data = plait.mix({"web": streamed(folder / "web"), "books": streamed(folder / "books", PACKED)})
    assert data.separate
    batches = islice(loader_of(data, batch_size={"web": 5, "books": 2}), 200)
    assert {(each.info.datasets[0], len(each["id"])) for each in batches} == {("web", 5), ("books", 2)}


def test_files_and_stores_share_batches(folder, tmp_path):
    store = plait.prepare(folder / "books", SPEC, out=tmp_path / "store")
    data = plait.mix({"books": plait.load(store.path, streaming=True), "tiny": streamed(folder / "tiny")})
    assert not data.separate
    ids = flat(ids_of(loader_of(data, max_tokens=100)))
    assert sorted(ids) == all_ids(SIZES["books"], DATASET) + all_ids(SIZES["tiny"], 2 * DATASET)


def test_what_needs_sizes_is_refused(folder):
    whole = plait.prepare(folder / "tiny", SPEC)
    for call, words in [
        (lambda: mixed(folder, temperature=2), "Give weights"),
        (lambda: mixed(folder, size=100), "Give weights"),
        (lambda: mixed(folder, weights={5: WEIGHTS}), "step 0"),
        (lambda: len(mixed(folder)), "does not know"),
        (lambda: plait.mix({"a": whole, "b": streamed(folder / "web")}), r"load\(data.path, streaming=True\)"),
        (lambda: plait.mix({"a": whole}, weights={0: {"a": 1}}), "only for streaming"),
    ]:
        with pytest.raises(plait.Error, match=words):
            call()


@pytest.mark.parametrize("separate", [False, True])
def test_no_record_comes_twice_until_nearly_all_of_its_dataset_have_come(folder, separate):
    ids = flat(ids_of(islice(loader_of(mixed(folder, weights=WEIGHTS, separate=separate), max_tokens=400), 400)))
    books = [each for each in ids if each // DATASET == 1]
    assert len(books) > 1000
    assert len(set(books[:740])) == 740  # of 800
    assert max(Counter(books[:1500]).values()) == 2


def test_a_new_loader_cannot_start_a_later_epoch_under_weights(folder):
    with pytest.raises(plait.Error, match="Keep one loader"):
        loader_of(mixed(folder, weights=WEIGHTS), batch_size=4).set_epoch(1)
