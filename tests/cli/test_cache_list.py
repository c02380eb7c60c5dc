"""`plait cache list` tells stores apart."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from own_fields import Jittered
from support import GPT2, write_jsonl

import plait
from plait import _sample, recipes

TOKENIZER = _sample.path("tokenizer")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def listed():
    """Return the indented lines under each store, by its key. The process has imported no user's field."""
    details = {}
    for line in subprocess.check_output([sys.executable, "-m", "plait", "cache", "list"], text=True).splitlines()[1:-1]:
        if line.startswith(" "):
            details[next(reversed(details))].append(line.strip())
        else:
            details[line.split()[0]] = []
    return details


def test_stores_of_one_file_show_how_they_differ(tmp_path):
    file = write_jsonl(tmp_path / "train.jsonl", [{"query": "q", "pos": ["a"], "n": 1}])
    long = "a" * 99
    specs = {
        "plain": recipes.retrieval(TOKENIZER),
        "limit": recipes.retrieval(TOKENIZER, query_max_length=9),
        "tokenizer": recipes.retrieval(GPT2),
        "size": recipes.retrieval(TOKENIZER, group_size=3),
        "recipe": recipes.reranking(TOKENIZER),
        "template": recipes.text(TOKENIZER, template=long + "{query}\x1b[31m" + long),
        "other template": recipes.text(TOKENIZER, template=long + "{query}" + long),
        "own": plait.Spec({"\x1b[0m": Jittered("n", 5)}),
        "other own": plait.Spec({"\x1b[0m": Jittered("n", 6)}),
    }
    keys = {name: plait.prepare(file, spec).path.name[:12] for name, spec in specs.items()}
    write_jsonl(file, [{"query": "r", "pos": ["a"], "n": 1}])
    keys["edited"] = plait.prepare(file, specs["recipe"]).path.name[:12]
    details = listed()
    shown = {name: " | ".join(details[key]) for name, key in keys.items()}
    assert len(set(shown.values())) == len(keys)
    assert all(text.isprintable() for text in shown.values())
    assert shown["limit"].startswith("retrieval: query (Text), passages (Group); query.max_length=9, passages.text.max")
    assert shown["tokenizer"].endswith("of 50,257 tokens")
    assert shown["size"].endswith("| with passages.takes.1.count=2")
    assert "| with hash of the input=" in shown["edited"]
    assert shown["own"] == "\\x1b[0m (Jittered) | with \\x1b[0m.most=5"


def test_stores_that_differ_in_nothing_that_they_hold_say_so():
    for on_error in ("raise", "skip"):
        plait.prepare([{"text": "owls"}], recipes.text(TOKENIZER), on_error=on_error)
    assert ["on_error" in lines[1] for lines in listed().values()] == [True, True]


def test_stores_of_every_revision_and_damaged_ones_are_listed(cache):
    stores = sorted({snapshot.parent for snapshot in (Path(__file__).parents[1] / "fixtures").rglob("data-*")})
    for number, store in enumerate(stores):
        shutil.copytree(store, cache / f"{number:012x}{'0' * 20}")
        (cache / f"{number:012x}{'0' * 20}" / "source.txt").write_text("train.jsonl")
    damaged = plait.prepare([{"text": "owls"}], recipes.text(TOKENIZER)).path
    [saved] = damaged.rglob("spec.json")
    saved.unlink()
    saved.write_text("[]")
    details = listed()
    assert details.pop(damaged.name[:12]) == ["its spec cannot be read"]
    assert len(details) == len(stores) > 0
    assert all(" (" in lines[0] for lines in details.values())
