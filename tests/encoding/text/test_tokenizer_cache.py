"""A tokenizer that is given by name loads from the cache the second time, and is never stale."""

import json
import os
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from support import BERT, SMOL, plain, tokenizer

import plait

RECORDS = [{"text": "Owls hunt"}, {"text": "a"}]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    return Path(shutil.copytree(files("plait") / "_sample" / "tokenizer", tmp_path / "tokenizer"))


def batch_from(tok):
    return plain(plait.recipes.text(tok).collate(RECORDS, return_tensors="np"))


def test_the_second_time_transformers_is_not_imported(folder):
    batch_from(folder), batch_from(BERT)
    code = "import sys, plait; [*map(plait.recipes.text, sys.argv[1:])]; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, folder, BERT], check=True)


def test_a_remembered_tokenizer_gives_the_same_spec(folder):
    specs = [plait.recipes.chat(tok) for tok in (SMOL, SMOL, tokenizer(SMOL))]
    assert specs[0] == specs[1] == specs[2]


def test_a_change_that_keeps_a_files_size_and_time_is_seen(folder):
    path = folder / "tokenizer_config.json"
    settings, status = json.loads(path.read_text()), path.stat()
    masks = []
    for side in ('"right"', ' "left"'):
        path.write_text(json.dumps(settings | {"padding_side": "?"}).replace('"?"', side))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        masks.append(batch_from(folder)["attention_mask"][1])
    assert masks[0] == masks[1][::-1] != masks[1]


def test_a_damaged_entry_is_made_again(folder):
    expected = batch_from(folder)
    [entry] = Path(os.environ["PLAIT_CACHE"], "plait-tokenizers").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b'"right"', b'"left"'))
    assert batch_from(folder) == expected
