"""Streaming from a server that drops connections."""

import json
import random
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import pytest
from reading_files import serving
from shards import DATASET, SPEC, all_ids, flat, ids_of, loader_of, streamed, write_shards

import plait


@contextmanager
def served(folder, is_dropped=lambda *request: False, down=()):
    """Serve ranges of a folder's files, but for those that are `down`. An answer stops halfway if `is_dropped`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self._head()

        def do_GET(self):
            body = self._head()
            with suppress(OSError):
                self.wfile.write(body[: len(body) // 2] if is_dropped(self.path, self.headers["Range"]) else body)

        def _head(self):
            path, wanted = folder / self.path.lstrip("/"), self.headers["Range"]
            if self.path in down or not path.is_file():
                self.send_error(503 if self.path in down else 404)
                return b""
            whole = path.read_bytes()
            first, last = (wanted or "bytes=0-").removeprefix("bytes=").split("-")
            body = whole[int(first) : int(last or len(whole)) + 1]
            self.send_response(206 if wanted else 200)
            self.send_header("Accept-Ranges", "bytes")
            self.send_header("Content-Length", str(len(body)))
            if wanted:
                self.send_header("Content-Range", f"bytes {first}-{int(first) + len(body) - 1}/{len(whole)}")
            self.end_headers()
            return body

        def log_message(self, *arguments):
            pass

    with serving(Handler) as host:
        yield f"http://{host}"


def test_a_shard_that_stays_down_is_named_and_the_run_goes_on_once_it_is_back(tmp_path):
    paths, down = write_shards(tmp_path, [3000] * 2), set()
    with served(tmp_path, down=down) as url:
        data = streamed([f"{url}/{path.name}" for path in paths], slice_bytes=4000)
        loader, seen = loader_of(data, batch_size=1), []

        def train():
            for batch in loader:
                seen.append(batch["id"].tolist())
                down.add("/part-001.jsonl")

        with pytest.raises(plait.Error, match=r"part-001\.jsonl"):
            train()
        down.clear()
        resumed = loader_of(data, batch_size=1)
        resumed.load_state_dict(loader.state_dict())
        rest = ids_of(resumed)
        assert ids_of(loader) == rest
        assert sorted(flat(seen + rest)) == all_ids([3000] * 2)


def test_a_killed_job_resumes_on_more_ranks_with_other_weights_and_no_row_is_lost_or_repeated(tmp_path):
    pytest.importorskip("torch")
    from tiny import torchrun

    write_shards(tmp_path / "web", [1200] * 4, suffixes=[".jsonl", ".jsonl.gz"])
    plait.prepare(write_shards(tmp_path / "raw", [3000], first=DATASET)[0], SPEC, out=tmp_path / "books")
    rng, dropped = random.Random(0), set()

    def is_dropped(*request):
        if request in dropped or rng.random() > 0.05:
            return False
        dropped.add(request)
        return True

    with served(tmp_path, is_dropped) as url:
        torchrun("streaming_loop.py", url, tmp_path, 1, 70, succeeds=False)
        torchrun("streaming_loop.py", url, tmp_path, 2, ranks=3)
    assert len(dropped) > 5

    steps = json.loads((tmp_path / "checkpoint.json").read_text())["steps"]
    assert [len(step) for step in steps] == [2] * 70 + [3] * (len(steps) - 70)
    later = flat(flat(steps[70:]))
    assert sum(each < DATASET for each in later) / len(later) == pytest.approx(2 / 3, abs=0.02)
    for own in (all_ids([1200] * 4), all_ids([3000], DATASET)):
        # A dataset that is through goes round again, while other ranks end the lap.
        known, counts = set(own), Counter()
        for step in steps:
            counts.update(each for each in flat(step) if each in known)
            assert max(counts.values(), default=1) == 1 or len(counts) > 0.95 * len(own)
        assert counts.keys() == known
        assert max(counts.values()) <= 2
