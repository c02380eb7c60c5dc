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

# What each case's name says has changed since. They were written by revision 1, and are never written again.
CASES = json.loads((FIXTURES / "revision_1" / "expected.json").read_text())


def old_store(name, tmp_path):
    return shutil.copytree(FIXTURES / "revision_1" / name, tmp_path / name)


def rebuilt(name, folder, **options):
    spec, case = plait.load(FIXTURES / "revision_1" / name).spec, CASES[name]
    return quietly(plait.prepare, case["records"], spec, out=folder, on_error=case["on_error"], **options)[0]


def one_batch(data):
    return plain(next(iter(plait.Loader(data, batch_size=len(data), shuffle=False, return_tensors="np"))))


def remaining(data, state):
    loader = plait.Loader(data, batch_size=state["batch_size"], max_tokens=state["max_tokens"], return_tensors="np")
    loader.load_state_dict(json.loads(json.dumps(state)))
    return [batch.info.records.tolist() for batch in loader]


@pytest.mark.parametrize("name", CASES)
def test_load_gives_the_batches_that_a_store_always_gave_and_prepare_mends_them(name, tmp_path):
    folder = old_store(name, tmp_path)
    assert one_batch(plait.load(folder, verify=True)) == CASES[name]["batch"]
    assert plait.load(folder).summary.notes == {}
    assert one_batch(rebuilt(name, folder))["labels"] != CASES[name]["batch"]["labels"]


@pytest.mark.parametrize(
    ("name", "plan"),
    [("labels", "batch_size"), ("labels", "max_tokens"), ("choices", "max_tokens"), ("tokens", "batch_size")],
)
def test_a_state_resumes_on_the_new_store_where_its_plan_cannot_have_changed(name, plan, tmp_path):
    saved = CASES[name]["states"][plan]
    for folder in (old_store(name, tmp_path), tmp_path / "elsewhere"):
        assert remaining(rebuilt(name, folder), saved["state"]) == saved["remaining"]


@pytest.mark.parametrize(("name", "plan"), [("tokens", "max_tokens"), ("records", "batch_size")])
def test_any_other_is_refused_and_resumes_on_the_old_store_which_is_kept(name, plan, tmp_path):
    saved, folder = CASES[name]["states"][plan], old_store(name, tmp_path)
    rebuilt(name, folder)
    with pytest.raises(plait.Error, match="another plan") as caught:
        remaining(rebuilt(name, folder, part_records=2), saved["state"])
    kept = plait.load(re.search(r"plait\.load\('(.*?)'\)", str(caught.value))[1], verify=True)
    assert one_batch(kept) == CASES[name]["batch"]
    assert remaining(kept, saved["state"]) == saved["remaining"]
    with pytest.raises(plait.Error, match="if you still have it"):
        remaining(rebuilt(name, tmp_path / "elsewhere"), saved["state"])


def test_the_old_store_shows_when_other_tokens_give_the_same_plan(tmp_path):
    state = CASES["tokens"]["states"]["max_tokens"]["state"] | {"max_tokens": 44, "delivered": 0}
    expected = remaining(plait.load(FIXTURES / "revision_1" / "tokens"), state)
    assert remaining(rebuilt("tokens", old_store("tokens", tmp_path)), state) == expected


def test_the_old_store_is_found_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    folder = old_store("tokens", tmp_path)
    cached = folder.rename(tmp_path / json.loads((folder / "manifest.json").read_text())["key"])
    with pytest.raises(plait.Error, match=re.escape(str(cached))):
        remaining(rebuilt("tokens", None), CASES["tokens"]["states"]["max_tokens"]["state"])


@pytest.mark.parametrize(("name", "editions"), [("labels", 1), ("tokens", 2)])
def test_an_old_store_stays_only_if_states_may_need_it_and_until_its_mark_is_deleted(name, editions, tmp_path):
    folder = old_store(name, tmp_path)
    rebuilt(name, folder)
    assert len(list(folder.glob("data-*"))) == editions
    for mark in folder.glob("data-*/keep"):
        mark.unlink()
    rebuilt(name, folder)
    assert len(list(folder.glob("data-*"))) == 1


def test_a_state_saved_today_on_an_old_store_goes_by_its_plan(tmp_path):
    loader = plait.Loader(plait.load(old_store("records", tmp_path)), batch_size=2, return_tensors="np")
    next(iter(loader))
    with pytest.raises(plait.Error, match="another plan"):
        remaining(rebuilt("records", tmp_path / "new"), loader.state_dict())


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
