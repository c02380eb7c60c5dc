"""A saved view opens as the view, whatever becomes of the stores that it read."""

import json
import pickle
import shutil

import numpy as np
import pytest
import stores
from lengths import loader, numbers
from own_fields import Frames, Jittered, Reversed
from pinned import FIXTURES
from support import BERT, GPT2, SMOL, plain
from views import contents, flat_spec, group_spec, labelled, with_teacher

import plait
from plait import Group, Spec, Take, Tokens, recipes

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

TEXTS = [" ".join(["owls hunt at night"] * (1 + n % 4) + [str(n)]) for n in range(8)]


def with_table(folder):
    return stores.prepare_job(stores.retrieval_job(folder / "job", queries=12), folder / "store")


def with_own_fields(_):
    members = Group(Take("members"), {"audio": Frames()})
    spec = Spec({"n": Jittered("n"), "text": Reversed(Tokens("ids")), "g": members}, keep=["n"])
    rows = [{"n": n, "ids": [n] * n, "members": [{"frames": [[n, 1]] * n}] * (n % 3)} for n in range(1, 9)]
    return plait.prepare([{}, *rows], spec, on_error="skip")


def with_all_values(_):
    data = with_teacher(labelled(group_spec()), group="g")
    scores = plait.collect(loader(data, batch_size=2), lambda batch: batch["g"]["key"] % 7, group="g")
    data = data.with_values({"score": scores}, group="g").with_values({"vector": np.ones((12, 3), np.float16)})
    return data.with_spec(group_spec(2, "random", layout="packed"))


def with_tags(_):
    fields = {"text": plait.Text("{words}", BERT, slots={"words": plait.Slot(cut="window")}, max_length=8)}
    rows = [{"words": text.split(), "tags": [len(word) for word in text.split()]} for text in TEXTS]
    return plait.prepare(rows, Spec(fields | {"labels": plait.Tags("tags", "text")}, main="text"))


def with_repeats(_):
    rows = [{"query": text, "pos": [text], "neg": [*TEXTS[:n], text, "a"]} for n, text in enumerate(TEXTS)]
    return plait.prepare(rows, recipes.retrieval(BERT, group_size=3))


DATASETS = {
    "a table": with_table,
    "own fields": with_own_fields,
    "all values": with_all_values,
    "tags in windows": with_tags,
    "left-out members": with_repeats,
    "masking": lambda _: plait.prepare([{"text": text} for text in TEXTS], recipes.masked_lm(BERT, max_length=8)),
    "windows": lambda _: with_teacher(
        plait.prepare([{"text": t} for t in TEXTS], recipes.pretraining(GPT2, max_length=6))
    ),
    "a table's rows": lambda _: plait.prepare(
        [{"id": n, "text": text} for n, text in enumerate(TEXTS)], recipes.retrieval(BERT).only("passages.text")
    ),
    "chunks, choices and spans": lambda folder: plait.load(shutil.copytree(FIXTURES / "version_1/store", folder / "s")),
    "an earlier revision's choices": lambda folder: plait.load(
        shutil.copytree(FIXTURES / "revision_1/choices", folder / "s")
    ),
}


def assert_same(saved, view):
    assert contents(saved) == contents(view)
    assert (saved.summary, list(saved.summary.skipped_records())) == (
        view.summary,
        list(view.summary.skipped_records()),
    )
    assert (saved.origins.tolist(), getattr(saved, "ids", None)) == (view.origins.tolist(), getattr(view, "ids", None))


@pytest.mark.parametrize("name", DATASETS)
def test_a_saved_view_gives_the_views_batches(name, tmp_path):
    data = DATASETS[name](tmp_path)
    usable = np.unique(np.concatenate(numbers(loader(data, batch_size=100))))
    some = data.select([*usable[::-2], usable[-1]])
    first = some.save(tmp_path / "some")
    assert_same(plait.load(tmp_path / "some"), some)
    joined = plait.concat([first, data, some])
    assert contents(joined) == contents(plait.concat([some, data, some]))
    joined.save(tmp_path / "joined")
    saved = plait.load(tmp_path / "joined")
    assert_same(saved, joined)
    assert_same(pickle.loads(pickle.dumps(saved)), joined)
    found, wanted = (plait.inspect(each).to_dict() for each in (saved, joined))
    assert found | {"source": None} == wanted | {"source": None}


def test_bad_records_at_the_end_are_saved_with_a_field_of_ones_own(tmp_path):
    data = plait.prepare([{"n": 1}, {"n": 2}, {}, {}], Spec({"n": Jittered("n")}), on_error="skip", part_records=2)
    assert_same(data.save(tmp_path), data)


def test_a_state_resumes_on_the_copy_which_needs_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    view = with_teacher(labelled(flat_spec())).split(0.3)[0]
    before = loader(view, max_tokens=20)
    batches = iter(before)
    next(batches)
    state, rest = before.state_dict(), plain(list(batches))
    view.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "cache")
    after = loader(plait.load((tmp_path / "saved").rename(tmp_path / "moved")), max_tokens=20)
    after.load_state_dict(state)
    assert plain(list(after)) == rest


def test_a_saved_split_holds_nothing_of_the_other_records(tmp_path):
    spec = recipes.retrieval(SMOL, keep=["note"])
    corpus = [{"id": "kept", "text": "owls"}, {"id": "SECRET", "text": "harbour"}]
    rows = [{"query": "hunt", "pos": ["kept"], "note": ""}, {"query": "harbour", "pos": ["SECRET"], "note": "SECRET"}]
    data = plait.prepare(rows, spec, tables={"corpus": corpus}).with_values({"weight": np.array([1, 77777], np.int64)})
    held_out = next(iter(loader(data.select([1]), batch_size=1)))["query"]["input_ids"][0].astype(np.uint16)

    def leaks(view, folder):
        arrays = b"".join(np.load(path).tobytes() for path in view.save(folder).path.rglob("*.npy"))
        return [each in arrays for each in (b"SECRET", held_out.tobytes(), np.int64(77777).tobytes())]

    assert leaks(data, tmp_path / "all") == [True] * 3
    assert leaks(data.select([0]), tmp_path / "train") == [False] * 3


def test_only_an_earlier_saved_dataset_is_replaced_and_only_when_asked(tmp_path):
    data = plait.prepare([{"ids": [n], "labels": [n]} for n in range(4)], flat_spec(), out=tmp_path / "prepared")
    one, other = (data.with_values({"weight": [weight] * 4}) for weight in (1, 2))
    saved = one.save(tmp_path / "saved")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    before, stamps = stores.contents(tmp_path), stores.stamps(tmp_path / "saved", "*.npy")
    for view, path, overwrite, message in [
        (other, "saved", False, "pass overwrite=True"),
        (saved.select([0]), "saved", True, "reads from"),
        (one, "prepared", True, "a store that prepare wrote"),
        (one, next((tmp_path / "saved").glob("data-*")), True, "a part of another store"),
        (one, "notes", True, "will not touch"),
        (one, "notes/mine.txt", True, "is a file"),
    ]:
        with pytest.raises(plait.StoreError, match=message):
            view.save(tmp_path / path, overwrite=overwrite)
    with pytest.raises(plait.StoreError, match="holds a saved dataset"):
        plait.prepare([{"ids": [1], "labels": [1]}], flat_spec(), out=tmp_path / "saved")
    one.save(tmp_path / "saved")
    saved.save(tmp_path / "saved")
    assert (stores.contents(tmp_path), stores.stamps(tmp_path / "saved", "*.npy")) == (before, stamps)

    assert contents(other.save(tmp_path / "saved", overwrite=True)) == contents(other)
    assert contents(pickle.loads(pickle.dumps(saved))) == contents(one)  # its reader keeps the earlier one


def test_a_full_disk_leaves_the_earlier_dataset(tmp_path):
    resource = pytest.importorskip("resource")
    data = labelled(flat_spec())
    data.save(tmp_path)
    large, limits = data.with_values({"vector": np.ones((12, 100_000))}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, limits[1]))
    try:
        with pytest.raises(plait.StoreError, match="Free some space"):
            large.save(tmp_path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(plait.load(tmp_path)) == contents(data)


def test_a_saved_dataset_of_version_2_opens_whole(tmp_path):
    """The fixture is never written again. A release that reads only version 1 refuses it."""
    folder = shutil.copytree(FIXTURES / "version_2", tmp_path / "version_2")
    expected, data = json.loads((folder / "expected.json").read_text()), plait.load(folder / "store")
    batches = loader(data, batch_size=2)
    assert (plain(list(batches)), data.origins.tolist()) == (expected["batches"], expected["origins"])
    batches.load_state_dict(expected["state"])
    assert plain(list(batches)) == expected["batches"][1:]
    assert json.loads((data.select([0]).save(tmp_path / "again").path / "manifest.json").read_text())["version"] == 2


@pytest.mark.parametrize("by", [None, False])
def test_a_saved_view_has_the_views_splits(by, tmp_path):
    view = plait.concat([labelled(flat_spec()), labelled(flat_spec(), seed=1)]).select([20, 3, 3, *range(23, 6, -1)])
    saved = view.save(tmp_path)
    for seed in range(3):
        found, wanted = (each.split(0.3, seed=seed, by=by)[0].split(0.5, by=by)[1] for each in (saved, view))
        assert found.origins.tolist() == wanted.origins.tolist()
