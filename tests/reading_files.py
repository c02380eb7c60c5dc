"""What the tests of input share: a way to see the records that `prepare` read."""

import threading
import warnings
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import pytest
from support import BERT, tokenizer

import plait


def prepared(source, *columns, **options):
    spec = plait.Spec({"text": plait.Text("{text}", tokenizer(BERT), max_length=16)}, keep=columns)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped")
        return plait.prepare(source, spec, **options)


def column(source, name="text", **options):
    loader = plait.Loader(prepared(source, name, **options), batch_size=512, shuffle=False, return_tensors="np")
    return [value for batch in loader for value in batch.info.raw[name]]


def refusal(source, *columns, kind=plait.RecordError):
    with pytest.raises(kind) as caught:
        prepared(source, *columns)
    return str(caught.value)


def skipped(source, **options):
    summary = prepared(source, on_error="skip", **options).summary
    return [(record.number, record.where, record.reason) for record in summary.skipped_records()]


def save(name, content):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / ".cache"))


@contextmanager
def serving(handler):
    pytest.importorskip("aiohttp")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket.listen(128)  # several ranks connect at once
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
