"""The demo, from the checkout and from a wheel, and a recipe's options as flags."""

import os
import subprocess
import sys
import zipfile
from importlib.resources import files
from pathlib import Path

import pytest
from support import write_jsonl

import plait

TOKENIZER = str(files("plait") / "_sample" / "tokenizer")
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import plait._cli; print(plait.__file__); plait._cli.main()"


def plait_command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "plait", *map(str, arguments)], capture_output=True, text=True, check=False
    )


@pytest.mark.newest
def test_the_demo_runs_from_a_wheel_offline_and_without_torch(tmp_path):
    build = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
        Path(__file__).parents[2],
    ]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "HF_HUB_OFFLINE": "1"}
    shown = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_TORCH, "demo"], env=environment, cwd=tmp_path, text=True
    )
    assert shown.startswith(str(tmp_path / "site"))
    assert (tmp_path / "site" / "plait" / "py.typed").exists()
    assert 'batch["passages"]["text"]["input_ids"]' in shown
    assert "positives[0]" in shown


@pytest.mark.parametrize(
    ("recipe", "flags", "options"),
    [
        (
            "compression",
            "--ratio 2,4 --chunk_length=16 --layout packed",
            {"ratio": [2, 4], "chunk_length": 16, "layout": "packed"},
        ),
        (
            "constrained",
            "--prompt {question} --answers 0=a,1=b --keep label",
            {"prompt": "{question}", "answers": {0: "a", 1: "b"}, "keep": ["label"]},
        ),
        ("chat", "--cut-answer --max-length None --keep label", {"cut_answer": True, "keep": ["label"]}),
        (
            "text",
            "--template {question} --no-escape --keep answer,label --keep context",
            {"template": "{question}", "escape": False, "keep": ["answer", "label", "context"]},
        ),
        (
            "text",
            '--template {question} --escape always --label answer --classes ["a","b,c"]',
            {"template": "{question}", "escape": "always", "label": "answer", "classes": ["a", "b,c"]},
        ),
    ],
)
def test_flags_give_the_spec_that_the_options_give(tmp_path, recipe, flags, options):
    record = (
        {"context": "c", "question": "q", "answer": "a"} if recipe != "chat" else {"prompt": "p", "completion": "c"}
    )
    record |= {"label": 1} if "keep" in options else {}
    path, out = write_jsonl(tmp_path / "train.jsonl", [record]), tmp_path / "out"
    run = plait_command("prepare", path, "--recipe", recipe, "--tokenizer", TOKENIZER, "--out", out, *flags.split())
    assert run.returncode == 0, run.stderr
    assert plait.load(out).spec == getattr(plait.recipes, recipe)(TOKENIZER, **options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe retreival", "The nearest is 'retrieval'"),
        ("--recipe retrieval --groupsize 4", "The nearest is '--group-size'"),
        ("--recipe retrieval --group-size many", "--group-size takes a whole number"),
        ("--recipe text --escape never", "--escape cannot be 'never'"),
        ("--recipe text --rename text", "--rename takes NEW=OLD"),
        ("--recipe text --rename text=a --rename text=b", "once for each new name"),
        ("--recipe context", "needs --context-tokenizer"),
    ],
)
def test_a_wrong_flag_is_a_message(flags, message):
    run = plait_command("prepare", "train.jsonl", "--tokenizer", TOKENIZER, *flags.split())
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert message in run.stderr


@pytest.mark.parametrize("command", ["prepare", "inspect"])
def test_columns_are_renamed_and_dropped_as_in_python(tmp_path, monkeypatch, command):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    record = {"page": {"body": "owls"}, "stars": 1, "text": "bats", "label": 0}
    path = write_jsonl(tmp_path / "train.jsonl", [record])
    flags = "--recipe text --label label --rename text=page.body --rename label=stars --drop text,label"
    run = plait_command(command, path, "--tokenizer", TOKENIZER, *flags.split())
    assert run.returncode == 0, run.stderr
    [store] = (tmp_path / "cache").glob("*/manifest.json")
    expected = plait.recipes.text(TOKENIZER, label="label").collate([{"text": "owls", "label": 1}], return_tensors="np")
    batch = plait.load(store.parent)[0]
    assert [batch[key].tolist() for key in expected] == [value.tolist() for value in expected.values()]
