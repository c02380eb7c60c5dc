"""Stores on other machines, which are a server on this one and a file system in memory."""

import random
import re
import threading
import traceback
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import stores
from lengths import loader
from pinned import recipe
from reading_files import serving
from streamed_stores import first_tokens, rows, streamed, token_store

import plait

SECRET = "s3same9"


class Files(BaseHTTPRequestHandler):
    """Serves ranges of files and lists no folder. The server's `statuses` answer the next requests in their place."""

    def do_GET(self):
        path, _, query = self.path.partition("?")
        file = self.server.root / path.lstrip("/")
        self.server.requests.append(path)
        if self.server.statuses or query != self.server.query or not file.is_file():
            refusal = 403 if query != self.server.query else 404
            self.send_error(self.server.statuses.pop() if self.server.statuses else refusal)
            return
        start, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{file.stat().st_size - 1}")))
        with file.open("rb") as stream:
            stream.seek(start)
            body = stream.read(last + 1 - start)
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{file.stat().st_size}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.root, server.requests, server.statuses, server.query = tmp_path, [], [], ""
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_that_lists_nothing_and_fails_for_a_moment_gives_every_record(server, tmp_path):
    token_store(tmp_path / "a", 20)
    token_store(tmp_path / "b", 20, first=21)
    token_store(tmp_path / "c", 2, first=41)
    data = streamed([f"{server.url}/a", f"{server.url}/b/", tmp_path / "c"])
    assert data.shards == [f"{server.url}/a", f"{server.url}/b", str(tmp_path / "c")]
    assert not any(path.endswith(".npy") or "/b/data-" in path for path in server.requests)
    server.statuses += [503]
    assert first_tokens(data) == list(range(1, 43))


def test_rows_all_over_a_table_take_few_requests(server, tmp_path):
    rng, ids = random.Random(0), [f"d{n}" for n in range(8000)]
    corpus = [{"id": id, "contents": stores.words(rng, 60)} for id in ids]
    records = [{"query": f"q{n}", "positives": {"doc_id": rng.sample(ids, 2)}} for n in range(40)]
    whole = plait.prepare(records, recipe("retrieval"), tables={"corpus": corpus}, out=tmp_path / "a")
    data = streamed(f"{server.url}/a", None)
    server.requests.clear()
    assert rows(data) == rows(whole)
    assert max(map(server.requests.count, server.requests)) <= 2  # for each file


def test_a_table_that_is_mostly_downloaded_in_vain_gives_a_warning(server, tmp_path):
    corpus = [{"id": f"{n}{'x' * 500_000 * (n % 2)}", "contents": "owls"} for n in range(160)]
    records = [{"query": "q", "positives": {"doc_id": [row["id"] for row in corpus[::2]]}}]
    plait.prepare(records, recipe("retrieval"), tables={"corpus": corpus}, out=tmp_path / "a")
    with pytest.warns(UserWarning, match="Copy them to a local disk"):
        rows(streamed(f"{server.url}/a"))


def test_a_glob_on_a_file_system_that_lists(tmp_path):
    system, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    for number in (10, 9):
        system.put(str(token_store(tmp_path / str(number), 2, first=10 * number)), f"{root}/{number}", recursive=True)
    try:
        assert first_tokens(streamed(f"memory:/{root}/*")) == [90, 91, 100, 101]
    finally:
        system.rm(root, recursive=True)


def test_a_glob_on_a_server_that_lists_and_ignores_ranges(tmp_path):
    for number in (10, 9):
        token_store(tmp_path / f"part {number}", 10, first=10 * number)
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as host:
        assert first_tokens(streamed(f"http://{host}/part*")) == list(range(90, 110))


def test_a_token_in_the_address_goes_with_each_request_and_into_no_message(server, tmp_path):
    token_store(tmp_path / "a", 3)
    server.query = f"token={SECRET}"
    data = streamed(f"{server.url}/a?token={SECRET}")
    [batch] = loader(data, batch_size=3, shuffle=False)
    assert str(batch.info.origins[2]) == f"{server.url}/a, record 2"
    server.query = "token=another"
    with pytest.raises(plait.StoreError, match=f"store in {server.url}/a: .*HTTP 403") as caught:
        first_tokens(data)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_what_is_missing_damaged_or_rebuilt_there_names_the_store(server, tmp_path):
    url = f"{server.url}/a"
    with pytest.raises(plait.StoreError, match=f"no store in {url}"):
        streamed(url)
    tokens = max(token_store(tmp_path / "a").rglob("*.npy"), key=lambda path: path.stat().st_size)
    data = streamed(url)
    tokens.write_bytes(tokens.read_bytes()[:-1] + b"\1")
    with pytest.raises(plait.StoreError, match=f"{url} is damaged.*checksum"):
        first_tokens(data)
    tokens.write_bytes(tokens.read_bytes()[:-1])
    with pytest.raises(plait.StoreError, match=f"{url} is damaged.*bytes"):
        first_tokens(data)
    tokens.unlink()
    with pytest.raises(plait.StoreError, match=f"{url} is damaged.*missing"):
        first_tokens(data)
    token_store(tmp_path / "a", first=2)
    with pytest.raises(plait.StoreError, match=f"{url} was rebuilt"):
        first_tokens(data)
