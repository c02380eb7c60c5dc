"""The help, and the flags that errors, warnings and cures name."""

import json
import re
import shlex
import sys

import pytest
from support import write_jsonl

import plait
from plait import _sample
from plait._cli import main

TOKENIZER = _sample.path("tokenizer")
CHAT = {"prompt": "When do owls hunt?", "completion": "At night, as a rule, and sometimes at dusk."}


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs `plait` in this process, and returns all that it prints, with each run of white space as one space."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")

    def run(line):
        monkeypatch.setattr(sys, "argv", ["plait", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return " ".join(" ".join([*capsys.readouterr(), str(stop.value.code or "")]).split())

    return run


@pytest.fixture
def on(run, tmp_path):
    def on(records, line, file="train.jsonl"):
        write_jsonl(tmp_path / file, records)
        return run(f"{line} --tokenizer {TOKENIZER}".replace("FILE", shlex.quote(file), 1))

    return on


@pytest.mark.parametrize("command", ["", "prepare", "inspect"])
def test_plain_help_lists_the_recipes(run, command):
    shown = run(f"{command} --help")
    assert all(name in shown for name in plait.recipes.__all__)
    assert "--recipe NAME --help" in shown


@pytest.mark.parametrize("recipe", plait.recipes.__all__)
def test_a_recipes_help_lists_each_option_with_its_help(run, recipe):
    shown = run(f"prepare --recipe {recipe} --help").replace("- ", "-")
    for name, word in re.findall(r"^    (\w+): (\S+)", getattr(plait.recipes, recipe).__doc__, re.MULTILINE):
        assert name == "tok" or re.search(f"--{name.replace('_', '-')} .*?{re.escape(word)}", shown)


def test_help_gives_types_and_defaults_wherever_the_recipe_is_named(run):
    shown = run("inspect --help --recipe=retrieval")
    assert "--group-size INTEGER The number of passages for each query, the positive included. [default: 8]" in shown
    assert "--pick first|rotate|random" in shown
    assert "--escape [always] / --no-escape" in shown
    assert "[required]" in run("prepare --recipe pretraining --help").partition("--max-length")[2]
    assert "The nearest is 'retrieval'" in run("prepare --recipe retreival --help")


@pytest.mark.parametrize(
    ("record", "flags", "cure"),
    [
        (CHAT | {"reward": 0}, "chat", "hand it on with --keep reward, or leave it out with --drop reward."),
        (CHAT | {"reward": 0}, "chat", "is read with --rename, or act on it with map= (only in Python)."),
        (CHAT, "chat --max-length 4", "Raise --max-length, or skip such records with --too-long skip"),
        (CHAT, "chat --max-length 4", "with --cut-answer or Slot(cut='end') (only in Python)."),
        (CHAT, "context --context-tokenizer TOK --max-length 8 --width 4", "8 does not fit --width 4."),
        (CHAT | {"label": True}, "preference", "pass --no-paired."),
        (CHAT, "retrieval --group-size 0", "--group-size must be"),
        (CHAT, "masked_lm --rate 7", "--rate is a share"),
        (CHAT, "constrained", "needs --task, or else --answers and a --prompt that"),
        ({"query": "q", "positives": {"doc_id": ["a"]}}, "retrieval", "Give the table with --table corpus=FILE."),
        (
            {"query": "q", "pos": ["a"]},
            "retrieval --passage-max-length 3 --passage-template 'one two three {text}'",
            "Raise --query-max-length or --passage-max-length,",
        ),
    ],
)
def test_an_error_names_the_flags_that_exist(on, record, flags, cure):
    assert cure in on([record], f"prepare FILE --recipe {flags.replace('TOK', str(TOKENIZER))}")


@pytest.mark.parametrize("column", ["my weight", "a,weight", " weight", "it's weight"])
def test_the_flag_that_a_cure_gives_works_as_it_is_typed(on, column):
    records = [CHAT | {column: 1}]
    error = on(records, "prepare FILE --recipe chat")
    flag = error[error.index("--drop") : -1]
    assert "1 kept whole" in on(records, f"prepare FILE --recipe chat {flag}")


@pytest.mark.parametrize(
    "text",
    [
        "use on_error='skip' now",
        "a max_length b",
        "a \"b\" map= 'c' Source(drop=) d",
        '"' + "a" * 40 + "' raise max_length or map= o",  # shortened in the middle of the quote's escape
    ],
)
def test_a_users_text_and_paths_are_never_rewritten(on, text):
    file = "my max_length map= '90s.jsonl"
    records = [{"text": "owls", "label": text}]
    error = on(records, "prepare FILE --recipe text --label label --classes a,b", file)
    with pytest.raises(plait.RecordError) as in_python:
        plait.prepare(file, plait.recipes.text(TOKENIZER, label="label", classes=["a", "b"]))
    assert error.startswith(f"error: {in_python.value.where}, field 'label': {in_python.value.problem}")
    assert "max_length map= x" in on([], "prepare 'no max_length map= x' --recipe text")


def test_a_saved_spec_has_no_flags_for_its_options(run, tmp_path):
    plait.recipes.chat(TOKENIZER, max_length=4).save_pretrained("spec")
    write_jsonl(tmp_path / "train.jsonl", [CHAT])
    assert "Raise max_length (only in Python), or" in run("prepare train.jsonl --spec spec")


def test_warnings_and_the_reports_cures_name_flags(on, run):
    records = [{"query": "q", "pos": ["a"], "prompt": "Find:"}, {"query": "r", "pos": []}]
    warned = on(records, "prepare FILE --recipe retrieval --on-error skip --out store")
    assert "summary.skipped_records() (only in Python) lists them" in warned
    for shown in (on(records, "inspect FILE --recipe retrieval"), run("inspect store")):
        assert "pass --query-template '{prompt} {query}'" in shown
        assert "`plait prepare --on-error skip`" in shown
        assert "--layout packed" in shown
    assert "--query-template" in json.loads(run("inspect store --json"))["notes"][0]["cure"]
    assert "query_template=" in plait.inspect("store").to_dict()["notes"][0]["cure"]


def test_rollouts_need_no_tokenizer(run, on, tmp_path):
    records = [{"prompt_ids": [5, 6], "completion_ids": [7], "advantage": 1}]
    assert "Leave out --tokenizer" in on(records, "inspect FILE --recipe rollouts")
    assert "--tokenizer NAME" in run("inspect train.jsonl --recipe chat")
    assert "Stored in" in run("prepare train.jsonl --recipe rollouts --values weight=advantage --out store")
    assert plait.load(tmp_path / "store").spec == plait.recipes.rollouts(values={"weight": "advantage"})
    assert "rollout" in run("inspect store")
