"""Streaming raw files from a web server on this machine, and from a file system in memory."""

import gzip
import io
import re
import threading
import traceback
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from reading_files import empty_folder, save  # noqa: F401
from streamed_files import LINES, ROWS, origins_by_n, pass_over, stored, streamed, streaming

import plait

SECRET = "s3same9"
BODY = "\n".join(LINES).encode()
pq.write_table(pa.Table.from_pylist(ROWS), _parquet := io.BytesIO(), row_group_size=25)
FILES = {"a.jsonl": BODY, "a.jsonl.gz": gzip.compress(BODY), "a.parquet": _parquet.getvalue(), "empty.jsonl": b""}


class Handler(BaseHTTPRequestHandler):
    """The server's `manner` is "ranges", "whole" or "no size". Each of its `mishaps` befalls one request."""

    def do_GET(self):
        server = self.server
        body = server.files[self.path.partition("?")[0][1:]]
        mishap = server.mishaps.pop(0) if server.mishaps else None
        status, headers = 200, {"ETag": xxhash.xxh64_hexdigest(body)}
        if server.manner == "ranges" and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            start, stop = int(asked[1]), min(int(asked[2]) + 1, len(body))
            status = 206 if start < stop else 416
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
            body = body[start:stop]
        if server.manner != "no size":
            headers["Content-Length"] = str(len(body))
        server.sent += len(body)
        self.send_response(mishap if isinstance(mishap, int) else status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body[: len(body) // 2] if mishap == "half" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.manner, server.mishaps, server.sent = dict(FILES), "ranges", [], 0
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("manner", ["ranges", "whole", "no size"])
def test_every_server_gives_every_record(server, manner):
    server.manner = manner
    assert streamed([f"http://{server.host}/{name}" for name in FILES]) == stored(
        [save(*each) for each in FILES.items()]
    )
    url = f"http://{server.host}/a.jsonl"
    assert origins_by_n(url) == {n: f"{url}, line {n + 1}" for n in range(60)}


@pytest.mark.parametrize("manner", ["ranges", "whole"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_failure_that_passes_costs_no_record(server, manner, name):
    server.manner = manner
    data = streaming(f"http://{server.host}/{name}")
    server.mishaps = ["half", 503]
    assert pass_over(data) == stored(save(name, FILES[name]))
    assert not server.mishaps


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_a_failure_that_lasts_names_the_shard_and_no_secret(server, name):
    data = streaming(f"http://ann:{SECRET}@{server.host}/{name}?signature={SECRET}")
    server.mishaps = [403] * 100
    with pytest.raises(plait.RecordError, match=f"^http://{server.host}/{name}: .*HTTP 403") as caught:
        pass_over(data)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_the_start_does_not_read_a_large_file(server):
    server.files["a.jsonl"] = (BODY + b"\n") * 4000
    streaming(f"http://{server.host}/a.jsonl")
    assert server.sent < 1 << 20 < len(server.files["a.jsonl"]) // 10


@pytest.mark.parametrize("manner", ["ranges", "whole"])
@pytest.mark.parametrize("body", [BODY.replace(b"owls", b"bats"), BODY[:100]], ids=["same size", "shorter"])
def test_a_file_that_has_changed_is_named(server, manner, body):
    server.manner = manner
    data = streaming(f"http://{server.host}/a.jsonl")
    server.files["a.jsonl"] = body
    with pytest.raises(plait.RecordError, match=r"a\.jsonl: the file changed"):
        pass_over(data)


def test_a_folder_on_another_file_system(tmp_path):
    system, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    system.pipe({f"{url}/{name}": FILES[name] for name in ("a.jsonl", "a.parquet")})
    data = streaming(url)
    assert pass_over(data) == stored(url)
    system.pipe(f"{url}/a.jsonl", BODY * 2)
    with pytest.raises(plait.RecordError, match=r"a\.jsonl: the file changed"):
        pass_over(data)
    system.rm(url, recursive=True)
