"""Files on other machines, which are a server on this one and a file system in memory."""

import io
import json
import traceback
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from pathlib import Path
from typing import ClassVar

import fsspec
import pytest
from reading_files import column, empty_folder, prepared, save, serving  # noqa: F401

import plait

TEXTS = [f"owl {number}" for number in range(2000)]
BODY = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
SECRET = "s3same9"


def answering(*answers):
    """Gives each answer in turn, and then the last again: a status, or "half" of the file."""

    class Handler(BaseHTTPRequestHandler):
        requests = 0

        def do_GET(self):
            answer = answers[min(Handler.requests, len(answers) - 1)]
            Handler.requests += 1
            self.send_response(200 if answer == "half" else answer)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(BODY[: len(BODY) // 2] if answer == "half" else BODY)

    return Handler


def failure(source):
    with pytest.raises(plait.Error) as caught:
        prepared(source)
    assert caught.value.__context__ is None
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


@pytest.mark.parametrize("answers", [(503, 429, 200), ("half", 200)])
def test_a_failure_that_passes_costs_no_record(answers):
    with serving(answering(*answers)) as host:
        assert column(f"http://{host}/a.jsonl") == TEXTS


@pytest.mark.parametrize(
    ("answer", "requests", "words"), [(503, 4, "HTTP 503"), (403, 1, "HTTP 403"), (404, 1, "no file")]
)
def test_a_failure_that_lasts_names_the_file_and_no_secret(answer, requests, words):
    with serving(handler := answering(answer)) as host:
        message = failure(f"http://ann:{SECRET}@{host}/a.jsonl?signature=a/*{SECRET}")
    assert message.startswith(f"http://{host}/a.jsonl: ")
    assert words in message
    assert handler.requests == requests


@pytest.mark.parametrize("url", ["zip://a.jsonl::http://{}/a.zip?key={}", "simplecache::http://{}/a.jsonl?key={}"])
def test_a_chained_address_keeps_its_secret(url):
    with serving(answering(403)) as host:
        assert "a.jsonl" in failure(url.format(host, SECRET))


def test_neither_a_report_nor_a_store_holds_the_secret():
    with serving(answering(200)) as host:
        url = f"http://ann:{SECRET}@{host}/a.jsonl?signature={SECRET}"
        report = plait.inspect(url, prepared(url).spec)
    assert "a.jsonl" in report.to_text()
    assert SECRET not in report.to_text() + report.to_html() + json.dumps(report.to_dict())
    assert not any(SECRET.encode() in path.read_bytes() for path in Path(".cache").rglob("*") if path.is_file())


def test_a_servers_folder_glob_and_list_give_their_files():
    Path("data").mkdir()
    for name in "ab":
        save(f"data/{name}.jsonl", json.dumps({"text": name}))
    save("files.txt", "data/a.jsonl\ndata/b.jsonl\n")
    with serving(SimpleHTTPRequestHandler) as host:
        for path in ("data/", "data/*.jsonl", "files.txt?key=a/b"):
            assert column(f"http://{host}/{path}") == ["a", "b"]


def test_a_glob_reaches_into_an_archive():
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("a.jsonl", "more/b.jsonl"):
            archive.writestr(name, json.dumps({"text": name}))
    assert column("zip://*.jsonl::a.zip") == ["a.jsonl"]
    assert column("zip://**/*.jsonl::a.zip") == ["a.jsonl", "more/b.jsonl"]


class Bucket(fsspec.AbstractFileSystem):
    """Keeps its listings as cloud file systems do. Each of `failures` is raised by one read past a file's start."""

    protocol = "testbucket"
    files: ClassVar = {}
    failures: ClassVar = []

    def ls(self, path, detail=True, **_):
        if path not in self.dircache:
            names = [name for name in self.files if path in (name, name.rpartition("/")[0])]
            self.dircache[path] = [{"name": name, "size": len(self.files[name]), "type": "file"} for name in names]
        return self.dircache[path]

    def invalidate_cache(self, path=None):
        self.dircache.clear()

    def _open(self, path, **_):
        return Connection(self.files[path])


class Connection(io.BytesIO):
    def read(self, size=-1):
        is_at_start, data = not self.tell(), super().read(min(size, 10_000))
        if Bucket.failures and not is_at_start:
            raise Bucket.failures.pop()
        return data


@pytest.fixture
def bucket():
    fsspec.register_implementation("testbucket", Bucket, clobber=True)
    Bucket.files, Bucket.failures = {"train/0.jsonl": BODY}, []
    return "testbucket://train"


def test_a_remote_folder_is_listed_afresh(bucket):
    assert column(bucket) == TEXTS
    Bucket.files["train/1.jsonl"] = b'{"text": "late"}'
    assert column(bucket) == column(f"{bucket}/*.jsonl") == [*TEXTS, "late"]


def test_a_read_that_breaks_off_goes_on_at_its_place(bucket):
    whole = prepared(bucket).path
    Bucket.failures = [ConnectionResetError(), TimeoutError()]
    assert prepared(bucket).path == whole
    assert not Bucket.failures


def test_a_read_that_is_denied_is_plaits_own_error(bucket):
    Bucket.failures = [PermissionError(f"the key {SECRET} has expired")]
    assert failure(bucket).startswith(f"{bucket}/0.jsonl: the download failed (PermissionError)")
