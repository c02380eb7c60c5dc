"""What a record may read, where its paths count from, and that the cache follows the images."""

import json
import multiprocessing
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from pictures import assert_pixels, clip, expected, image_spec, opened, pixels
from support import write_jsonl
from vision import png, processor

import plait

pytestmark = pytest.mark.newest

ONE, OTHER, PRIVATE = (png(20, 30, seed) for seed in range(3))
BOTH_WAYS = pytest.mark.parametrize("streaming", [False, True])


def folder_with(folder, image, name="a.png"):
    """Write an image, and a file with one record that has this name for it."""
    folder.mkdir(parents=True)
    (folder / "a.png").write_bytes(image)
    return write_jsonl(folder / "rows.jsonl", [{"image": name}])


def unchanged(record):
    return record


@BOTH_WAYS
@pytest.mark.parametrize("map", [None, unchanged])
def test_paths_count_from_each_records_own_file(tmp_path, monkeypatch, streaming, map):
    folder_with(tmp_path / "one", ONE), folder_with(tmp_path / "other", OTHER)
    monkeypatch.chdir(tmp_path)
    data = plait.prepare(
        plait.Source(["one/rows.jsonl", "other/rows.jsonl"], map=map), image_spec(), streaming=streaming
    )
    monkeypatch.chdir("/")
    assert_pixels(data, ONE, OTHER)


def test_paths_count_from_the_file_on_an_executor_in_another_folder(tmp_path, monkeypatch):
    folder_with(tmp_path / "one", ONE)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(int).result()
        monkeypatch.chdir(tmp_path)
        assert_pixels(plait.prepare("one/rows.jsonl", image_spec(), executor=executor), ONE)


@BOTH_WAYS
@pytest.mark.parametrize("name", ["../data2/p.png", "{}/p.png", "file://{}/p.png", "link.png", "folder/p.png"])
def test_a_file_outside_the_folder_is_read_only_if_allowed(tmp_path, name, streaming):
    (outside := tmp_path / "data2").mkdir()
    (outside / "p.png").write_bytes(PRIVATE)
    path = folder_with(tmp_path / "data", ONE, name.format(outside))
    path.with_name("link.png").symlink_to(outside / "p.png")
    path.with_name("folder").symlink_to(outside)
    assert_pixels(plait.prepare(plait.Source(path, may_read=[outside]), image_spec(), streaming=streaming), PRIVATE)
    for source in (path, plait.Source(path, map=unchanged)):
        with pytest.raises(plait.RecordError, match=r"line 1, field 'image'.*outside the source's folder.*may_read"):
            pixels(plait.prepare(source, image_spec(), streaming=streaming))
    with pytest.raises(plait.RecordError, match="outside the source's folder"):
        image_spec().collate(plait.Source(path))


@BOTH_WAYS
def test_a_glob_allows_all_of_its_folder_which_may_be_a_link(tmp_path, streaming):
    folder_with(tmp_path / "real" / "rows", OTHER, "../b.png")
    (tmp_path / "real" / "b.png").write_bytes(ONE)
    (tmp_path / "link").symlink_to(tmp_path / "real")
    assert_pixels(plait.prepare(f"{tmp_path}/link/*/rows.jsonl", image_spec(), streaming=streaming), ONE)


def test_the_links_of_the_hub_cache_are_followed_to_its_blobs_only(tmp_path):
    repository = tmp_path / "hub" / "datasets--a--b"
    (snapshot := repository / "snapshots" / "0123").mkdir(parents=True)
    folder_with(repository / "blobs", ONE)
    for name in ("a.png", "rows.jsonl"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    assert_pixels(plait.prepare(snapshot / "rows.jsonl", image_spec()), ONE)

    (tmp_path / "hub" / "blobs").mkdir()
    (repository / "blobs" / "a.png").rename(shared := tmp_path / "hub" / "blobs" / "a")
    (repository / "blobs" / "a.png").symlink_to(shared)
    assert_pixels(plait.prepare(snapshot / "rows.jsonl", image_spec()), ONE)

    shared.rename(tmp_path / "private.png")
    shared.symlink_to(tmp_path / "private.png")
    with pytest.raises(plait.RecordError, match="outside the source's folder"):
        plait.prepare(snapshot / "rows.jsonl", image_spec())


@pytest.fixture
def site(tmp_path):
    """Serve a folder. Yield its URL, and the paths that were asked for."""
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path != "/public/moved.png":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", "/private/a.png")
            return self.end_headers()

        def log_message(self, *arguments):
            pass

    folder_with(tmp_path / "public", ONE), folder_with(tmp_path / "private", PRIVATE)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_url_is_fetched_only_if_allowed_and_only_once(site):
    url, asked = site
    records = [{"image": f"{url}/public/a.png"}]
    for refused in (partial(plait.prepare, records, image_spec()), partial(image_spec().collate, records)):
        with pytest.raises(plait.RecordError, match=rf"may_read=\['{url}'\]"):
            refused()
    assert not asked
    for _ in range(2):
        assert_pixels(plait.prepare(plait.Source(records, may_read=[url]), image_spec()), ONE)
    assert asked == ["/public/a.png"]


@pytest.mark.parametrize(
    "path", ["private/a.png", "public/../private/a.png", "public/%2e%2e/private/a.png", "public/moved.png"]
)
def test_an_allowed_url_allows_no_other(site, path):
    url, asked = site
    with pytest.raises(plait.RecordError, match="may not make plait fetch"):
        plait.prepare(plait.Source([{"image": f"{url}/{path}"}], may_read=[f"{url}/public"]), image_spec())
    assert not any("private" in each for each in asked)


def test_a_url_with_no_image_is_a_bad_record(site):
    with pytest.raises(plait.RecordError, match=r"record 0, field 'image': .*gone\.png"):
        plait.prepare(plait.Source([{"image": f"{site[0]}/gone.png"}], may_read=[site[0]]), image_spec())


@BOTH_WAYS
def test_a_remote_file_reads_no_local_image(site, tmp_path, monkeypatch, streaming):
    pytest.importorskip("aiohttp")
    monkeypatch.chdir(tmp_path / "private")
    with pytest.raises(plait.RecordError, match="on another machine"):
        pixels(plait.prepare(f"{site[0]}/public/rows.jsonl", image_spec(), streaming=streaming))


@pytest.mark.parametrize("value", ["photos", [""], ["ftp://127.0.0.1/a"], True])
def test_may_read_is_a_list_of_folders_and_urls(value):
    with pytest.raises(plait.SpecError, match="may_read must be a list"):
        plait.Source("rows.jsonl", may_read=value)


@pytest.mark.parametrize("out", [None, "store"])
def test_the_cache_follows_the_images(tmp_path, out):
    prepare = partial(plait.prepare, spec=image_spec(), out=out and tmp_path / out)
    path = folder_with(tmp_path / "one", ONE)
    snapshots = set(prepare(path).path.glob("data-*"))
    assert set(prepare(path).path.glob("data-*")) == snapshots
    assert_pixels(prepare(folder_with(tmp_path / "other", OTHER)), OTHER)
    path.with_name("a.png").write_bytes(PRIVATE)
    assert_pixels(prepare(path), PRIVATE)


def test_a_skipped_image_is_taken_once_it_is_there(tmp_path):
    path = write_jsonl(folder_with(tmp_path / "one", ONE), [{"image": "a.png"}, {"image": "b.png"}])
    with pytest.warns(UserWarning, match="Skipped 1"):
        plait.prepare(path, image_spec(), on_error="skip")
    path.with_name("b.png").write_bytes(OTHER)
    assert_pixels(plait.prepare(path, image_spec(), on_error="skip"), ONE, OTHER)


def test_a_moved_folder_is_prepared_again_and_a_run_resumes_on_it(tmp_path):
    path = write_jsonl(folder_with(tmp_path / "here", ONE), [{"image": "a.png"}, {"image": "b.png"}])
    path.with_name("b.png").write_bytes(OTHER)
    loader = plait.Loader(before := plait.prepare(path, image_spec()), batch_size=1, shuffle=False, return_tensors="np")
    next(iter(loader))
    shutil.move(tmp_path / "here", tmp_path / "there")
    with pytest.raises(plait.RecordError, match=r"record 0, field 'image': .*here/a.png cannot be read any more"):
        pixels(before)

    after = plait.prepare(tmp_path / "there" / "rows.jsonl", image_spec())
    resumed = plait.Loader(after, batch_size=1, shuffle=False, return_tensors="np")
    resumed.load_state_dict(loader.state_dict())
    np.testing.assert_array_equal([batch["pixel_values"][0] for batch in resumed], expected(OTHER))


@pytest.mark.parametrize("way", ["prepare", "streaming", "collate"])
def test_a_tables_paths_count_from_the_tables_file(tmp_path, way):
    table = write_jsonl(folder_with(tmp_path / "table", ONE), [{"id": "x", "image": "a.png"}])
    path = write_jsonl(folder_with(tmp_path / "rows", OTHER), [{"ids": ["x"], "own": [{"image": "a.png"}]}])
    takes = [plait.Take("ids", table="photos"), plait.Take("own")]
    spec = plait.Spec({"photos": plait.Group(takes, {"image": plait.Image("image", clip())})})
    for file in (ONE, PRIVATE):
        table.with_name("a.png").write_bytes(file)
        if way == "collate":
            batch = spec.collate(plait.Source(path), tables={"photos": table}, epoch=0, return_tensors="np")
        else:
            data = plait.prepare(path, spec, tables={"photos": table}, streaming=way == "streaming")
            [batch] = plait.Loader(data, batch_size=1, return_tensors="np")
        np.testing.assert_array_equal(batch["photos"]["image"]["pixel_values"], expected(file, OTHER))


def test_the_cache_follows_an_image_inside_a_chat_that_a_cell_holds_as_json(tmp_path):
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "What?"}]
    messages = json.dumps([{"role": "user", "content": parts}, {"role": "assistant", "content": "Blocks."}])
    path = write_jsonl(folder_with(tmp_path / "one", ONE), [{"messages": messages}])
    for file in (ONE, OTHER):
        path.with_name("a.png").write_bytes(file)
        wanted = processor("llava").image_processor([opened(file)], return_tensors="np")["pixel_values"]
        np.testing.assert_array_equal(pixels(plait.prepare(path, plait.recipes.chat(processor("llava")))), wanted)
