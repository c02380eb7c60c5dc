"""Programs and files that work with one release work with every later one."""

import json
import shutil

import pytest
from own_fields import Jittered
from pinned import FIXTURES, golden_batch, golden_names, public_api
from shards import flat, ids_of, loader_of, pinned_mix
from support import plain

import plait


@pytest.mark.newest
def test_the_public_names_signatures_and_flags_are_the_pinned_ones():
    assert public_api() == (FIXTURES / "public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("name", golden_names())
def test_a_recipes_defaults_give_its_golden_batch(name):
    assert golden_batch(name) == json.loads((FIXTURES / "golden_batches.json").read_text())[name]


@pytest.fixture
def version_1(tmp_path):
    """Files that the first release wrote, and what it read from them. They are never written again."""
    folder = shutil.copytree(FIXTURES / "version_1", tmp_path / "version_1")
    return folder, json.loads((folder / "expected.json").read_text())


def test_a_version_1_store_opens_whole(version_1):
    folder, expected = version_1
    data = plait.load(folder / "store", verify=True)
    assert (data.summary.kept, data.summary.cut, data.summary.skipped) == (2, 5, 1)
    assert [record.number for record in data.summary.skipped_records()] == [2]
    (batch,) = plait.Loader(data, batch_size=len(data), shuffle=False, return_tensors="np")
    assert (plain(batch), batch.info.raw) == (expected["batch"], expected["raw"])


def test_a_version_1_spec_gives_the_same_batch(version_1):
    folder, expected = version_1
    spec = plait.Spec.from_pretrained(folder / "spec")
    assert plain(spec.collate(expected["prompts"], return_tensors="np")) == expected["prompt_batch"]


def test_a_version_1_loader_state_resumes_with_the_same_records_and_members(version_1):
    folder, expected = version_1
    loader = plait.Loader(plait.load(folder / "store"), max_tokens=expected["max_tokens"], seed=3, return_tensors="np")
    loader.load_state_dict(json.loads((folder / "loader_state.json").read_text()))
    assert [plain([batch.info.records, batch.info.members]) for batch in loader] == expected["remaining"]


def test_a_version_1_store_has_views_but_no_ids(version_1):
    folder, expected = version_1
    data = plait.load(folder / "store")
    view = plait.concat([data.select(range(4)), data.with_spec(data.spec).select(range(4, 8))])
    (batch,) = plait.Loader(view, batch_size=len(data), shuffle=False, return_tensors="np")
    assert (plain(batch), batch.info.raw) == (expected["batch"], expected["raw"])
    with pytest.raises(plait.Error, match="Prepare its source again"):
        _ = batch.info.ids


def test_a_store_with_a_users_field_opens_with_the_same_draws(tmp_path):
    data = plait.load(shutil.copytree(FIXTURES / "own_field", tmp_path / "store"))
    (batch,) = plait.Loader(data, batch_size=2, shuffle=False, return_tensors="np")
    audio = {"values": [[[1, 2], [3, 4]], [[0, 0], [0, 0]]], "mask": [[1, 1], [0, 0]]}
    assert (data.spec.fields["n"], plain(batch)) == (Jittered("n"), {"n": [1792, 2710], "audio": audio})


def test_a_streaming_state_resumes_with_exactly_the_remaining_records(tmp_path):
    folder = shutil.copytree(FIXTURES / "streaming", tmp_path / "streaming")
    state, remaining = (json.loads((folder / name).read_text()) for name in ("loader_state.json", "remaining.json"))
    loader = loader_of(pinned_mix(folder), max_tokens=3)
    loader.load_state_dict(state)
    assert sorted(flat(ids_of(loader))) == sorted(flat(remaining))
