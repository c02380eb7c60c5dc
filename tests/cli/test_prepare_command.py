import os
import pty
import subprocess
import sys

import filelock
import pytest
from stores import contents, prepare_job, retrieval_job, save, text_spec, texts

import plait
from plait import _sample

pytestmark = pytest.mark.newest

PLAIT = [sys.executable, "-m", "plait"]


def run(*arguments):
    return subprocess.run([*PLAIT, *map(str, arguments)], capture_output=True, text=True, timeout=300)


@pytest.fixture
def spec(tmp_path):
    text_spec().save_pretrained(tmp_path / "spec")
    return tmp_path / "spec"


def test_a_recipe_with_flags_a_table_and_workers_gives_the_store_that_python_gives(tmp_path):
    job, out = retrieval_job(tmp_path / "job"), tmp_path / "out"
    recipe = ["--recipe", "retrieval", "--tokenizer", _sample.path("tokenizer"), "--group-size", 3]
    table = ["--table", f"corpus={job / 'corpus.jsonl'}"]
    result = run("prepare", job / "train.jsonl", *recipe, *table, "--out", out, "--workers", 2)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("70 records")
    assert contents(out) == contents(prepare_job(job, tmp_path / "python", part_records=32_768).path)


def test_a_bad_record_is_a_message_or_a_warning_and_never_a_traceback(tmp_path, spec):
    path = save(tmp_path / "in.jsonl", [*texts(2), {"txt": "owls"}])
    failed = run("prepare", path, "--spec", spec)
    assert failed.returncode == 1
    assert failed.stderr.startswith(f"error: {path}, line 3, field 'text'")
    assert failed.stderr.count("\n") == 1
    skipped = run("prepare", path, "--spec", spec, "--on-error", "skip")
    assert skipped.stderr.startswith("warning: Skipped 1 of 3 records")
    assert "2 kept whole, 0 cut, 1 skipped" in skipped.stdout


def test_the_cache_is_listed_and_cleared_but_for_what_is_in_use_or_not_plaits(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    (tmp_path / ("0" * 32)).mkdir()
    source = save(tmp_path / ("0" * 32) / "mine.jsonl", texts(1234))
    in_use = plait.prepare(source, text_spec())
    first, second = (plait.prepare(texts(count), text_spec()).path for count in (5, 6))
    with pytest.raises(plait.RecordError):
        plait.prepare([*texts(2), {}], text_spec(), part_records=1)

    _, *rows, total = run("cache", "list").stdout.splitlines()
    assert total.startswith("3 stores")
    (row,) = (row.split() for row in rows if row.startswith(in_use.path.name[:12]))
    assert (row[3], row[-1]) == ("1,234", str(source))

    assert "No cached store has the key 'xyz'" in run("cache", "clear", "xyz").stderr
    run("cache", "clear", first.name[:8])
    assert (first.exists(), second.exists()) == (False, True)
    assert "in use" in run("cache", "clear").stdout
    assert set(tmp_path.iterdir()) == {source.parent, in_use.path}


def test_a_terminal_shows_a_bar_while_the_work_is_long_with_the_files_name_as_text(tmp_path, spec):

    source, out = save(tmp_path / "in.jsonl", texts(3)), tmp_path / "[red]out"
    out.mkdir()
    screen, terminal = pty.openpty()
    command = [*PLAIT, "prepare", source, "--spec", spec, "--out", out]
    with filelock.FileLock(out / ".plait-lock"):
        environment = {**os.environ, "TERM": "xterm", "COLUMNS": "400"}
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=environment)
        os.close(terminal)
        shown = b""
        while b"[red]out" not in shown:
            shown += os.read(screen, 4096)
    assert b"Waiting for another process" in shown
    assert process.communicate(timeout=300)[0].startswith(b"3 records")
    os.close(screen)
