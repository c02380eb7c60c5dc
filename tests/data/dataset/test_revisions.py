"""Stores and loader states from before a rule was mended, and templates that print the date."""

import datetime
import json
import re
import shutil

import pytest
from pinned import FIXTURES
from support import SMOL, plain, tokenizer
from templates import assistant, quietly, user

import plait

# They were written by the release that had that revision, and are never written again. In revision 1, a case's name
# says what was mended since.
CASES = {
    f"revision_{revision}/{name}": case
    for revision in (1, 2)
    for name, case in json.loads((FIXTURES / f"revision_{revision}" / "expected.json").read_text()).items()
}
RETRIEVAL, NULLS = CASES["revision_2/retrieval"], CASES["revision_2/nulls"]


def old_store(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def rebuilt(name, folder, **options):
    spec, case = plait.load(FIXTURES / name).spec, CASES[name]
    source = plait.Source(case["records"], map=lambda record: {k: v for k, v in record.items() if k != "score"})
    source = source if "score" in case["records"][0] else case["records"]
    return quietly(plait.prepare, source, spec, out=folder, on_error=case.get("on_error", "raise"), **options)[0]


def one_batch(data):
    return plain(next(iter(plait.Loader(data, batch_size=100, shuffle=False, return_tensors="np"))))


def resumed(data, state, **options):
    options = options or {name: state[name] for name in ("batch_size", "max_tokens")}
    loader = plait.Loader(data, return_tensors="np", **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def remaining(data, state):
    return [batch.info.records.tolist() for batch in resumed(data, state)]


def resumes(data, saved):
    """Whether the rest of the epoch is the one that the release gave. The later fixtures hold the members too."""
    if "loader" not in saved:
        return remaining(data, saved["state"]) == saved["remaining"]
    batches = resumed(data, saved["state"], **saved["loader"])
    return [plain([batch.info.records, batch.info.members]) for batch in batches] == saved["remaining"]


def views_of(data):
    """As the fixture's program made them, with the recipe of today and the split of then."""
    classes = plait.load(FIXTURES / "revision_2/classes")
    return {
        "split": data.split(0.3, by=False)[0],
        "with_spec": data.with_spec(plait.recipes.retrieval(data.spec.fields["query"].tokenizer, group_size=3)),
        "with_values": data.select([7, 1, 2, 5, 0]).with_values({"weight": [1.0] * 5}),
        "concat": plait.concat([data, data.select([1, 2])]),
        "mix": plait.mix({"a": data, "b": classes}, weights={"a": 1, "b": 2}),
    }


def named_in(error):
    return plait.load(re.search(r"plait\.load\('(.*?)'\)", str(error))[1])


@pytest.mark.parametrize("name", CASES)
def test_a_store_gives_the_batches_and_resumes_the_states_that_it_always_did(name):
    data = plait.load(FIXTURES / name, verify=True)
    assert one_batch(data) == CASES[name]["batch"]
    assert data.summary.notes == CASES[name].get("notes", {})
    assert all(resumes(data, saved) for saved in CASES[name]["states"].values())


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("revision_1")])
def test_prepare_follows_the_mended_rules_and_keeps_the_earlier_store(name, tmp_path):
    folder = old_store(name, tmp_path)
    [earlier] = folder.glob("data-*")
    for part_records in (2, 3):
        assert one_batch(rebuilt(name, folder, part_records=part_records))["labels"] != CASES[name]["batch"]["labels"]
    rebuilt(name, folder, part_records=3)
    assert len(list(folder.glob("data-*"))) == 2
    assert one_batch(plait.load(earlier)) == CASES[name]["batch"]


def test_a_saved_spec_follows_the_mended_rules(tmp_path):
    with pytest.raises(plait.RecordError, match="reasoning"):
        rebuilt("revision_2/chat", tmp_path)


@pytest.mark.parametrize("view", RETRIEVAL["views"])
def test_a_state_resumes_on_its_view_of_the_old_store_and_of_one_that_was_built_again(view, tmp_path):
    old = plait.load(FIXTURES / "revision_2/retrieval")
    new = plait.prepare(RETRIEVAL["records"], plait.recipes.retrieval(old.spec.fields["query"].tokenizer, group_size=2))
    assert [resumes(views_of(data)[view], RETRIEVAL["views"][view]) for data in (old, new)] == [True, True]


def test_a_state_is_refused_on_a_split_that_now_falls_otherwise():
    train, _ = plait.load(FIXTURES / "revision_2/retrieval").split(0.3)
    with pytest.raises(plait.Error, match="by=False"):
        resumes(train, RETRIEVAL["views"]["split"])


@pytest.mark.parametrize("name", ["retrieval", "documents", "choices", "classes"])
def test_a_state_resumes_on_a_new_store_that_has_its_plan(name, tmp_path):
    name = f"revision_2/{name}"
    assert all(resumes(rebuilt(name, tmp_path), saved) for saved in CASES[name]["states"].values())


def test_the_earlier_store_vouches_for_records_whose_fingerprint_has_changed(tmp_path):
    table = pytest.importorskip("pyarrow").Table.from_pylist(NULLS["records"])
    source, folder = pytest.importorskip("datasets").Dataset(table), old_store("revision_2/nulls", tmp_path)
    data = plait.prepare(source, plait.load(folder).spec, out=folder)
    assert resumes(data, NULLS["states"]["batch_size"])
    assert resumes(data.select([5, 1, 2, 0]), NULLS["views"]["select"])
    for other in (data.select([5, 1, 2, 3]), plait.prepare(source.select([1, 0, 2, 3, 4, 5]), data.spec, out=folder)):
        with pytest.raises(plait.Error, match="other data"):
            resumes(other, NULLS["views"]["select"] if len(other) == 4 else NULLS["states"]["batch_size"])


@pytest.mark.parametrize("name", ["revision_1/tokens", "revision_1/records"])
def test_a_state_that_names_no_plan_is_sent_to_the_earlier_store(name, tmp_path):
    saved = CASES[name]["states"]["batch_size"]
    with pytest.raises(plait.Error, match="repeats what the run saw") as caught:
        resumes(rebuilt(name, old_store(name, tmp_path)), saved)
    assert resumes(named_in(caught.value), saved)
    with pytest.raises(plait.Error, match=r"data-<key> in out, or `plait cache list`"):
        resumes(rebuilt(name, tmp_path / "elsewhere"), saved)


def test_the_earlier_store_is_found_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    folder, case = old_store("revision_2/documents", tmp_path), CASES["revision_2/documents"]
    (folder / "source.txt").write_text("the source")
    cached = folder.rename(tmp_path / json.loads((folder / "manifest.json").read_text())["key"])
    spec = plait.recipes.pretraining(plait.load(cached).spec.fields["text"].tokenizer, max_length=14)
    with pytest.raises(plait.Error, match="another spec") as caught:
        resumes(plait.prepare(case["records"], spec), case["states"]["max_tokens"])
    assert named_in(caught.value).path == cached


def test_a_state_of_revision_1_resumes_on_the_store_that_revision_2_put_in_the_place_of_its_own():
    data = plait.load(FIXTURES / "revision_2/successor")
    assert all(resumes(data, saved) for saved in CASES["revision_1/labels"]["states"].values())


def test_a_state_saved_today_on_an_old_store_goes_by_its_plan(tmp_path):
    loader = plait.Loader(plait.load(FIXTURES / "revision_1/records"), batch_size=2, return_tensors="np")
    next(iter(loader))
    with pytest.raises(plait.Error, match=r"another plan|other data"):
        remaining(rebuilt("revision_1/records", tmp_path), loader.state_dict())


def test_stores_whose_choices_have_other_tokens_are_not_joined(tmp_path):
    with pytest.raises(plait.SpecError, match="choices have other tokens"):
        plait.concat([plait.load(FIXTURES / "revision_1/choices"), rebuilt("revision_1/choices", tmp_path)])


DATED = "{{ date_string or strftime_now('%B') }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
CHATS = [{"messages": [user("owls " * count), assistant("Yes.")]} for count in range(1, 30)]


@pytest.fixture
def set_today(monkeypatch):
    def set_to(day):
        class Date(datetime.date):
            today = classmethod(lambda cls: cls.fromisoformat(day))

        monkeypatch.setattr(datetime, "date", Date)

    return set_to


def dated(template=DATED, **options):
    return plait.prepare(CHATS, plait.recipes.chat(tokenizer(SMOL), chat_template=template, **options))


def test_an_unpinned_date_is_part_of_the_key_and_a_pinned_one_holds(set_today):
    stores = {}
    for day in ("2031-05-01", "2031-06-01"):
        set_today(day)
        stores[day] = dated(), dated(date="2030-03-04"), dated(template_kwargs={"date_string": "Never"})
    (may, *pinned_in_may), (june, *pinned_in_june) = stores.values()
    openings = [tokenizer(SMOL).decode(one_batch(data)["input_ids"][0])[:3] for data in (may, june, *pinned_in_june)]
    assert openings == ["May", "Jun", "Mar", "Nev"]
    assert may.path != june.path
    assert [data.path for data in pinned_in_may] == [data.path for data in pinned_in_june]


def test_a_state_from_a_day_with_other_lengths_is_refused_and_resumes_once_that_day_is_pinned(set_today):
    template = DATED.replace("strftime_now('%B')", "'x ' * (strftime_now('%d') | int)")
    set_today("2031-05-01")
    loader = plait.Loader(dated(template), max_tokens=120, return_tensors="np")
    batches = iter(loader)
    next(batches)
    state, expected = loader.state_dict(), [batch.info.records.tolist() for batch in batches]
    set_today("2031-06-01")
    assert remaining(dated(template), state) == expected
    set_today("2031-06-28")
    with pytest.raises(plait.Error, match="date='2031-05-01'"):
        remaining(dated(template), state)
    assert remaining(dated(template, date="2031-05-01"), state) == expected
