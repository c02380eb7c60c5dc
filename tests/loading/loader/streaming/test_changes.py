"""Resuming a streaming run after its data or its options have changed."""

import json
import shutil
from collections import Counter
from itertools import islice

import pytest
from shards import DATASET, PACKED, SHARD, SPEC, all_ids, flat, ids_of, loader_of, streamed, through_json, write_shards

import plait

SIZES = [1500] * 4


class Stopped:
    """A run that was stopped after 1,000 of its 6,000 records."""

    def __init__(self, folder, suffix):
        self.folder, self.suffix = folder / "data", suffix
        self.paths = write_shards(self.folder, SIZES, suffixes=[suffix])
        loader = loader_of(streamed(self.folder), batch_size=4)
        self.seen = flat(ids_of(islice(loader, 250)))
        self.state, self.rest = through_json(loader.state_dict()), ids_of(loader)

    def resumed(self, data=None, *, changed=False, **options):
        loader = loader_of(data or streamed(self.folder), **(options or {"batch_size": 4}))
        loader.load_state_dict(self.state, changed=changed)
        return loader

    def only_if_told(self, words, data=None, **options):
        """Return all the ids that the run gives if it goes on like this."""
        with pytest.raises(plait.Error, match=f"{words}.*changed=True"):
            self.resumed(data, **options)
        return sorted(self.seen + flat(ids_of(self.resumed(data, changed=True, **options))))


@pytest.fixture(params=[".jsonl", ".jsonl.gz"])
def run(request, tmp_path):
    return Stopped(tmp_path, request.param)


def test_the_same_data_gives_the_same_batches_wherever_it_lies(run, tmp_path):
    assert len(json.dumps(run.state)) < 5000
    assert str(tmp_path) not in json.dumps(run.state)
    moved = shutil.move(run.folder, tmp_path / "elsewhere")
    assert ids_of(run.resumed(streamed(moved))) == ids_of(run.resumed(streamed(moved), changed=True)) == run.rest


def test_a_resume_encodes_only_the_open_blocks_again(tmp_path):
    write_shards(tmp_path, [9000])
    seen = []

    def data():
        source = plait.Source(tmp_path, map=lambda record: seen.append(1) or record)
        return plait.prepare(source, SPEC, streaming=True, slice_bytes=1000)

    loader, resumed = (loader_of(data(), batch_size=1) for _ in range(2))
    assert len(ids_of(islice(loader, 8000))) == 8000
    resumed.load_state_dict(loader.state_dict())
    seen.clear()
    assert len(ids_of(resumed)) == 1000
    assert len(seen) < 1000 + 2 * 32 * 15


def test_another_budget_or_layout(run):
    assert run.only_if_told("batch_size=4", max_tokens=300) == all_ids(SIZES)
    assert run.only_if_told("another spec", streamed(run.folder, PACKED)) == all_ids(SIZES)


def test_a_dropped_shard(run):
    run.paths[1].unlink()
    of_dropped = [each for each in run.seen if each // SHARD == 1]
    assert run.only_if_told("1 more shard") == sorted(
        [each for each in all_ids(SIZES) if each // SHARD != 1] + of_dropped
    )


def test_an_added_shard_in_another_folder_is_spread_over_the_rest(run, tmp_path):
    added = write_shards(tmp_path / "more", [1500], first=DATASET, suffixes=[run.suffix])
    data = streamed([*added, *run.paths])
    assert run.only_if_told(r"no .*more/part-000", data) == all_ids(SIZES) + all_ids([1500], DATASET)
    rest = flat(ids_of(run.resumed(data, changed=True)))
    assert 200 < sum(each >= DATASET for each in rest[len(rest) // 2 :]) < 1300


def test_a_renamed_shard_is_not_read_again(run):
    run.paths[0].rename(run.folder / f"zebra{run.suffix}")
    assert run.only_if_told("another order") == all_ids(SIZES)


def test_an_added_dataset_and_then_other_weights(run, tmp_path):
    write_shards(tmp_path / "code", [3000], first=DATASET)
    named = {"code": streamed(tmp_path / "code"), "web": streamed(run.folder)}
    assert run.only_if_told("one dataset", plait.mix(named)) == all_ids(SIZES) + all_ids([3000], DATASET)

    loader = run.resumed(plait.mix(named, weights={"code": 1, "web": 1}), changed=True)
    first = flat(ids_of(islice(loader, 500)))
    run.state = through_json(loader.state_dict())
    later = plait.mix(named, weights={"code": 1, "web": 4})
    with pytest.raises(plait.Error, match="other weights"):
        run.resumed(later)
    second = flat(ids_of(islice(run.resumed(later, changed=True), 1000)))
    assert [sum(each >= DATASET for each in ids) for ids in (first, second)] == pytest.approx([1000, 800], abs=2)
    assert set(Counter(run.seen + first + second).values()) == {1}


def test_a_changed_shard_that_is_partly_read_is_an_error_even_if_told(run):
    write_shards(run.folder, [1500], first=1, suffixes=[run.suffix])
    with pytest.raises(plait.Error, match=r"other content in .*part-000"):
        run.resumed()
    with pytest.raises(plait.Error, match=r"part-000.* has changed, and the run has read part of it"):
        run.resumed(changed=True)


def test_code_that_now_gives_other_records_is_an_error(run):
    source = plait.Source(run.folder, map=lambda record: record if record["id"] % 3 else None)
    with pytest.raises(plait.Error, match="gives other records"):
        list(run.resumed(plait.prepare(source, SPEC, streaming=True, slice_bytes=2000), changed=True))


def test_what_the_order_follows_from_may_not_change(run):
    cut = plait.Spec({**SPEC.fields, "text": plait.Tokens("ids", max_length=5)}, main="text")
    for data, options, words in [
        (None, {"seed": 1}, "seed=0"),
        (None, {"shuffle": False}, "shuffle=True"),
        (streamed(run.folder, slice_bytes=999), {}, "slice_bytes=2000"),
        (streamed(run.folder, cut), {}, "other tokens"),
    ]:
        with pytest.raises(plait.Error, match=f"{words}.*even with changed=True"):
            run.resumed(data, changed=True, batch_size=4, **options)


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_run_that_a_bad_record_stopped_goes_on_with_skipping(tmp_path):
    [path] = write_shards(tmp_path, [9000])
    path.write_text(path.read_text().replace('4321, "ids": [', '4321, "ids": ["x", '))
    loader, seen = loader_of(streamed(path), batch_size=4), []
    with pytest.raises(plait.RecordError, match="line 4322"):
        seen.extend(batch["id"].tolist() for batch in loader)
    resumed = loader_of(streamed(path, on_error="skip"), batch_size=4)
    resumed.load_state_dict(loader.state_dict(), changed=True)
    assert sorted(flat(seen + ids_of(resumed))) == [each for each in range(9000) if each != 4321]
    assert (resumed.summary.kept, resumed.summary.skipped) == (8999, 1)


def test_states_of_whole_and_of_streaming_data_are_not_exchanged(run):
    whole = loader_of(plait.prepare(run.folder, SPEC), batch_size=4)
    with pytest.raises(plait.Error, match="streaming=True"):
        whole.load_state_dict(run.state)
    with pytest.raises(plait.Error, match="needs a run that streams"):
        whole.load_state_dict(whole.state_dict(), changed=True)
    run.state = whole.state_dict()
    with pytest.raises(plait.Error, match="streaming=False"):
        run.resumed()


def test_a_damaged_state_gives_an_error_of_plaits_own(tmp_path):
    run = Stopped(tmp_path, ".jsonl.gz")
    whole = run.state

    def places(value, path=()):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        for key in keys:
            yield (*path, key)
            yield from places(value[key], (*path, key))

    for *path, last in places(whole):
        for wrong in ("x", -1.5, [[]]):
            inner = run.state = through_json(whole)
            for key in path:
                inner = inner[key]
            inner[last] = wrong
            try:
                loader = run.resumed()
            except plait.Error:
                continue
            assert sorted(flat(ids_of(loader))) == sorted(flat(run.rest)), (path, last)


@pytest.mark.parametrize("weights", [None, {"a": 1}])
def test_laps_that_were_dealt_ahead_do_not_outlive_a_change(tmp_path, weights):
    first, second = write_shards(tmp_path, [200, 200])
    loader = loader_of(plait.mix({"a": streamed([first], slice_bytes=99_999)}, weights={"a": 1}), batch_size=4)
    seen = flat(ids_of(islice(loader, 5)))
    resumed = loader_of(plait.mix({"a": streamed([first, second], slice_bytes=99_999)}, weights=weights), batch_size=4)
    resumed.load_state_dict(loader.state_dict(), changed=True)
    assert sorted(seen + flat(ids_of(resumed))) == all_ids([200, 200])
