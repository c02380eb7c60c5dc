"""Streamed stores that are damaged, rebuilt, many or large."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from pinned import FIXTURES
from streamed_stores import first_tokens, rows, streamed, token_store

import plait


def file_of(store, array):
    manifest = json.loads((store / "manifest.json").read_text())
    return store / f"data-{manifest['key']}" / manifest["columns"].get(array, array)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 0x40
    path.write_bytes(data)


def refusal(store, words):
    return pytest.raises(plait.StoreError, match=f"{re.escape(str(store))} .*{words}")


@pytest.mark.parametrize(
    ("array", "position"),
    [("text.ids", 200), ("text.ids", 20_000), ("text.ids", -1), ("text.ids.offsets", -20), ("pages.xxh3", -30)],
)
def test_one_wrong_bit_is_found(array, position, tmp_path):
    flip(file_of(token_store(tmp_path), array), position)
    with refusal(tmp_path, "does not match its checksum"):
        first_tokens(streamed(tmp_path))


def test_verify_false_checks_nothing(tmp_path):
    flip(file_of(token_store(tmp_path), "text.ids"), 128)
    assert first_tokens(streamed(tmp_path, verify=False)) == [0x41, *range(2, 41)]


def test_the_checksums_of_the_first_release_that_had_them_still_serve(tmp_path):
    store = shutil.copytree(FIXTURES / "pages", tmp_path / "store")
    assert first_tokens(streamed(store, 1)) == [1, 2, 3]
    flip(file_of(store, "text.ids"), -1)
    with refusal(store, "does not match its checksum"):
        first_tokens(streamed(store, 1))


def test_an_earlier_store_is_checked_where_a_file_is_read_whole(tmp_path):
    store = shutil.copytree(FIXTURES / "revision_1/tokens", tmp_path / "store")
    flip(file_of(store, "/record.key"), -1)
    with refusal(store, "does not match its checksum"):
        rows(streamed(store))


@pytest.mark.parametrize("bound", [-5, 0, 1 << 50])
def test_wrong_bounds_are_found_without_checksums(bound, tmp_path):
    offsets = np.load(file_of(token_store(tmp_path), "text.ids.offsets"), mmap_mode="r+")
    offsets[17] = bound
    offsets.flush()
    with refusal(tmp_path, "is damaged"):
        first_tokens(streamed(tmp_path, verify=False))


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("text.ids", lambda path: path.unlink(), "is missing"),
        ("pages.xxh3", lambda path: path.unlink(), "is missing"),
        ("text.ids", lambda path: path.write_bytes(path.read_bytes()[:-1]), "does not have its 48,128 bytes"),
        ("spec/spec.json", lambda path: flip(path, 30), "does not match its checksum"),
        ("../manifest.json", lambda path: path.write_text(path.read_text().replace(": 40", ": 39")), "was changed"),
        ("../manifest.json", lambda path: path.write_text("{"), "cannot be read"),
    ],
)
def test_a_damaged_file_names_its_store(name, damage, words, tmp_path):
    damage(file_of(token_store(tmp_path), name))
    with refusal(tmp_path, words):
        first_tokens(streamed(tmp_path))


def test_a_rebuild_does_not_disturb_a_stream_of_few_stores(tmp_path):
    data = streamed(token_store(tmp_path, 3))
    token_store(tmp_path, 3, first=11)
    assert (first_tokens(data), first_tokens(streamed(tmp_path))) == ([1, 2, 3], [11, 12, 13])


def test_clearing_the_cache_spares_a_store_that_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    token_store(None, 3)
    [manifest] = tmp_path.glob("*/manifest.json")
    data = streamed(manifest.parent)
    subprocess.run([sys.executable, "-m", "plait", "cache", "clear"], check=True, capture_output=True)
    assert first_tokens(data) == [1, 2, 3]


@pytest.mark.parametrize("was_read", [False, True])
def test_among_many_stores_one_that_is_rebuilt_is_an_error(was_read, tmp_path):
    data = streamed([token_store(tmp_path, 1)] * 9)
    if was_read:
        assert first_tokens(data) == [1] * 9
    token_store(tmp_path, 1, first=11)
    with refusal(tmp_path, "was rebuilt"):
        first_tokens(data)


PASS = """
import resource, sys, plait
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
batches = plait.Loader(plait.load(sys.argv[1], streaming=True), max_tokens=1 << 17, return_tensors="np")
records = sum(len(batch.info.records) for batch in batches)
print(records, next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_more_stores_take_no_more_descriptors_and_no_more_memory(tmp_path):
    store = token_store(tmp_path / "store", 50, length=4000)
    for number in range(1000):
        (tmp_path / f"link-{number:03}").symlink_to(store)
    passes = (subprocess.check_output([sys.executable, "-c", PASS, tmp_path / glob]) for glob in ("l*-[01]*", "link-*"))
    (few, kilobytes_for_few), (many, kilobytes_for_many) = (map(int, output.split()) for output in passes)
    assert (few, many) == (200 * 50, 1000 * 50)
    assert kilobytes_for_many < kilobytes_for_few + 100_000  # the further stores hold 640 MB
