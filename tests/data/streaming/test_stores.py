"""A streamed store gives what the loaded one gives."""

import pickle
import random
import shutil

import numpy as np
import pytest
import stores
from lengths import loader
from own_fields import Frames, Jittered, Reversed
from pinned import FIXTURES, RECIPES, recipe
from streamed_stores import SPEC, first_tokens, rows, streamed, token_store
from support import plain
from views import flat_spec, group_spec, labelled, with_teacher

import plait
from plait import Group, Spec, Take, Tokens

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

EARLIER = sorted(
    path.parent.relative_to(FIXTURES).as_posix()
    for path in FIXTURES.rglob("manifest.json")
    if not path.parent.name.startswith("data-")
)


def assert_same(folders, slice_bytes, epochs=1):
    whole = plait.concat([plait.load(folder) for folder in folders])
    assert rows(streamed(folders, slice_bytes), epochs) == rows(whole, epochs)


def summary_of_a_pass(data):
    batches = loader(data, batch_size=500, shuffle=False)
    list(batches)
    return batches.summary


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_gives_the_rows_of_the_joined_stores(name, tmp_path):
    records = RECIPES[name][1]
    plait.prepare(records * 3, recipe(name), out=tmp_path / "a", part_records=4)
    plait.prepare(records[::-1], recipe(name), out=tmp_path / "b")
    assert_same([tmp_path / "a", tmp_path / "b"], 300, epochs=2)


@pytest.mark.parametrize("name", EARLIER)
def test_a_store_of_an_earlier_release_streams(name, tmp_path):
    assert_same([shutil.copytree(FIXTURES / name, tmp_path / "store")], 400)


@pytest.mark.parametrize("slice_bytes", [1, 3000, None])
def test_a_table_of_many_pages_gives_each_record_its_members(slice_bytes, tmp_path):
    rng = random.Random(0)
    corpus = [{"id": f"d{n}", "contents": stores.words(rng, 30)} for n in range(4000)]
    ids = [f"d{n}" for n in range(4000)]
    records = [
        {"query": f"q{n}", "positives": {"doc_id": rng.sample(ids, 1)}, "negatives": {"doc_id": rng.sample(ids, 4)}}
        for n in range(30)
    ]
    spec = recipe("retrieval", group_size=3)
    plait.prepare(records, spec, tables={"corpus": corpus}, out=tmp_path)
    assert_same([tmp_path], slice_bytes, epochs=2)


def test_long_texts_that_recur_far_apart_come_whole(tmp_path):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(stores.WORDS, k=900)) for _ in range(25)]
    plait.prepare([{"text": text} for text in texts + texts[::3]], recipe("pretraining", max_length=2048), out=tmp_path)
    assert_same([tmp_path], 20_000)


@pytest.mark.parametrize("part_records", [2, 100])
def test_own_fields_draw_the_same_among_bad_records(part_records, tmp_path):
    members = Group(Take("members"), {"audio": Frames()})
    spec = Spec({"n": Jittered("n"), "text": Reversed(Tokens("ids")), "g": members}, keep=["n"])
    good = [{"n": n, "ids": [n] * n, "members": [{"frames": [[n, 1]] * n}] * (1 + n % 3)} for n in range(1, 10)]
    plait.prepare([{}, *good, {}, {}], spec, on_error="skip", out=tmp_path, part_records=part_records)
    assert_same([tmp_path], 200, epochs=2)


def with_all_values(seed):
    data = with_teacher(labelled(group_spec(), seed), group="g")
    scores = plait.collect(loader(data, batch_size=2), lambda batch: batch["g"]["key"] % 7, group="g")
    vectors = np.arange(36, dtype=np.float16).reshape(12, 3)
    data = data.with_values({"score": scores}, group="g").with_values({"vector": vectors})
    return data.with_spec(group_spec(2, "random", layout="packed"))


@pytest.mark.parametrize("make", [with_all_values, lambda seed: with_teacher(labelled(flat_spec(), seed))])
def test_saved_datasets_bring_their_values(make, tmp_path):
    make(0).save(tmp_path / "a")
    make(1).select([9, 0, 5, 5]).save(tmp_path / "b")
    assert_same([tmp_path / "a", tmp_path / "b"], 500, epochs=2)


@pytest.mark.parametrize("bad", [[{}], [{}, {"ids": "x"}, {"ids": [-1]}]])
def test_a_pass_counts_and_lists_what_the_stores_do(bad, tmp_path):
    rng = random.Random(0)
    records = [rng.choice(bad) if rng.random() < 0.6 else {"ids": [n] * (n % 7 + 1), "label": 1} for n in range(1400)]
    spec = Spec({"text": Tokens("ids", max_length=5)}, main="text")
    source = plait.Source(stores.save(tmp_path / "a.jsonl", [*records, {"drop": 1}]), map=unless_dropped)
    whole = [
        plait.prepare(source, spec, on_error="skip", out=tmp_path / "a"),
        plait.prepare(records[:99], spec, on_error="skip", out=tmp_path / "b"),
    ]
    found, wanted = summary_of_a_pass(streamed([tmp_path / "a", tmp_path / "b"], 9000)), plait.concat(whole).summary
    assert (wanted.dropped, len(wanted.reasons) > 1) == (1, len(bad) > 1)
    assert found == wanted
    assert list(found.skipped_records()) == list(wanted.skipped_records())


def unless_dropped(record):
    return None if record.get("drop") else record


def test_a_tables_skipped_rows_are_no_slices_records(tmp_path):
    corpus = [{"id": "a", "contents": "owls"}, {"id": "b"}]
    records = [{"query": f"q{n}", "positives": {"doc_id": ["ab"[n == 5]]}} for n in range(6)]
    whole = plait.prepare(records, recipe("retrieval"), tables={"corpus": corpus}, on_error="skip", out=tmp_path)
    record, row = whole.summary.skipped_records()
    assert (record.number, row.number) == (5, None)
    assert list(summary_of_a_pass(streamed(tmp_path, 1)).skipped_records()) == [record]


def test_a_batch_names_each_records_store_and_its_number_there(tmp_path):
    firsts = {str(token_store(tmp_path / name, first=first)): first for name, first in [("a", 1), ("b", 101)]}
    found = []
    for batch in loader(streamed(list(firsts)), batch_size=7):
        assert [firsts[each.file] + each.number for each in batch.info.origins] == batch["input_ids"][:, 0].tolist()
        found += map(str, batch.info.origins)
    assert sorted(found) == sorted(f"{name}, record {number}" for name in firsts for number in range(40))


def test_a_glob_takes_its_folders_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        token_store(tmp_path / "all" / "en" / f"part-{number}", 1, first=number)
    (tmp_path / "all" / "en" / "part-list.txt").write_text("no store")
    for pattern in ("all/en/*", "all/*/part-*/", "all/**"):
        assert first_tokens(streamed(f"{tmp_path}/{pattern}")) == [1, 2, 10]
    assert first_tokens(streamed([tmp_path / "all/en/part-2", tmp_path / "all/en/part-1*"])) == [2, 1, 10]


def test_a_folder_may_look_like_a_glob_or_be_a_snapshot(tmp_path):
    [snapshot] = token_store(tmp_path / "[a]", 2).glob("data-*")
    assert first_tokens(streamed([tmp_path / "[a]", snapshot, f"file://{snapshot}/"])) == [1, 2] * 3


def test_a_state_resumes_on_moved_stores_and_on_no_others(tmp_path):
    for name, first in [("a", 1), ("b", 101)]:
        token_store(tmp_path / "here" / name, first=first)
    before = loader(streamed(tmp_path / "here/*"), batch_size=7)
    batches = iter(before)
    next(batches)
    state, rest = before.state_dict(), plain(list(batches))
    after = loader(streamed((tmp_path / "here").rename(tmp_path / "there") / "*"), batch_size=7)
    after.load_state_dict(state)
    assert plain(list(after)) == rest
    token_store(tmp_path / "there/b", first=102)
    with pytest.raises(plait.Error, match="there/b"):
        loader(streamed(tmp_path / "there/*"), batch_size=7).load_state_dict(state)


def test_a_pickled_dataset_streams(tmp_path):
    data = pickle.loads(pickle.dumps(streamed(token_store(tmp_path))))
    assert first_tokens(data) == list(range(1, 41))


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: plait.prepare([{"ids": [1]}], Spec({"text": Tokens("ids", max_length=9)}, main="text")), "max_length"),
        (lambda: plait.prepare([{"ids": [1]}], SPEC).with_values({"weight": [[1.0, 2.0]]}), "unlike added values"),
    ],
)
def test_stores_that_concat_refuses_are_refused(other, words, tmp_path):
    plait.prepare([{"ids": [2]}], SPEC).with_values({"weight": [[1.0]]}).save(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    other().save(tmp_path / "c")
    with pytest.raises(plait.SpecError, match=words) as caught:
        streamed(tmp_path / "*")
    assert f"{tmp_path / 'a'} and {tmp_path / 'c'}" in str(caught.value)
    with pytest.raises(plait.SpecError, match=words):
        plait.mix({name: streamed(tmp_path / name) for name in "ac"}, separate=False)


def test_an_earlier_store_joins_a_new_one_with_its_spec(tmp_path):
    old = shutil.copytree(FIXTURES / "revision_2/documents", tmp_path / "old")
    plait.prepare([{"text": "owls hunt"}], plait.load(old).spec, out=tmp_path / "new")
    assert_same([old, tmp_path / "new"], 400)


@pytest.mark.parametrize(
    ("path", "options", "words"),
    [
        (["a", "a"], {}, "streaming=True, or load each and join them with plait.concat"),
        ("*", {}, "takes no glob. Pass streaming=True"),
        ("memory://ann:secret@host/a", {}, r"^memory://host/a is a URL.*Pass streaming=True"),
        ("a", {"slice_bytes": 9}, "only for streaming"),
        ("a", {"streaming": True, "slice_bytes": 0}, "at least 1"),
        ("a", {"streaming": True, "verify": True}, "Leave one out"),
        ([], {"streaming": True}, "list of stores is empty"),
        ({"a"}, {"streaming": True}, "sorted"),
        (["a", 3], {"streaming": True}, "not 3"),
        ("b*", {"streaming": True}, r"No folder matches b\*"),
        (["a", "aa"], {"streaming": True}, "no store in aa: no such folder. The nearest is 'a'"),
        (".", {"streaming": True}, r"For the stores inside it, give \./\*"),
        ("*", {"streaming": True}, "no store in gone"),
    ],
)
def test_a_wrong_call_gets_a_cure(path, options, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    token_store(tmp_path / "a", 1)
    (tmp_path / "gone").symlink_to(tmp_path / "unmounted")
    with pytest.raises(plait.Error, match=words):
        plait.load(path, **options)
