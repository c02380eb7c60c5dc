import gzip
import json
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading_files import column, empty_folder, prepared, refusal, save, skipped  # noqa: F401

import plait


def records(*texts):
    return [{"text": str(text)} for text in texts]


def lines(*texts):
    return "".join(json.dumps(record) + "\n" for record in records(*texts))


def parquet(name, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), name, **options)
    return name


@pytest.fixture
def folder():
    for name in ("data/test", "data/.checkpoints"):
        Path(name).mkdir(parents=True)
    for name in ("10.json", "2.json", "1.JSON", "test/3.json", ".checkpoints/4.json", "._2.json", "notes.txt"):
        save(f"data/{name}", lines(name))
    return Path("data")


def test_a_folder_gives_its_data_files_in_natural_order(folder):
    assert column(folder) == column("data/") == column("data/*") == ["1.JSON", "2.json", "10.json"]


def test_a_glob_reaches_subfolders_but_not_hidden_ones(folder):
    (folder / "test").rename(folder / "more")
    assert column("data/**/*.json") == ["2.json", "10.json", "test/3.json"]


def test_a_list_of_paths_keeps_its_order_and_may_mix_formats(folder):
    paths = [folder / "10.json", save("a[1].csv", "text\ncell\n"), "data/test", parquet("a.parquet", records("row"))]
    assert column(paths) == column(iter(paths)) == ["10.json", "cell", "test/3.json", "row"]


def test_a_text_file_may_list_paths_relative_to_itself_or_the_working_folder(folder):
    content = f"10.json\r\n\r\ndata/2.json\r\n{(folder / 'test/3.json').absolute()}\r\n"
    assert column(save("data/list.txt", content)) == ["10.json", "2.json", "test/3.json"]
    assert "list.txt, line 2: there is no file '5.json'" in refusal(save("data/list.txt", "2.json\n5.json\n"))


def test_many_tiny_files_keep_their_order_and_their_names():
    Path("data").mkdir()
    for number in range(700):
        save(f"data/{number}.json", "{\n}" if number == 432 else lines(number))
    assert column("data", on_error="skip", part_records=300) == [str(n) for n in range(700) if n != 432]
    assert skipped("data", part_records=300) == [(432, "data/432.json, line 1", "missing column")]


@pytest.mark.parametrize(
    ("path", "words"),
    [("data/10.jsno", "The nearest is data/10.json"), ("data/*.csv", "No file matches"), (".", "/**/*.jsonl")],
)
def test_a_path_that_gives_nothing_says_what_to_try(folder, path, words):
    assert words in refusal(path, kind=plait.Error)


def test_the_cache_follows_the_content_and_the_options_but_not_the_path():
    first = prepared(save("a.tsv", 'text\n"a"\n')).path
    assert prepared(save("b.tsv", 'text\n"a"\n')).path == first
    assert prepared(plait.Source("a.tsv", quoting=False)).path != first
    assert column(save("a.tsv", 'text\n"b"\n')) == ["b"]


@pytest.mark.parametrize(
    "write", [lambda text: save("a.jsonl", lines(text)), lambda text: parquet("a.pq", records(text))]
)
def test_a_worker_notices_that_its_file_has_changed(write):
    class Meddling(ThreadPoolExecutor):
        def submit(self, *arguments, **options):
            write("b")
            return super().submit(*arguments, **options)

    with Meddling(1) as executor, pytest.raises(plait.RecordError, match="changed while it was read"):
        prepared(write("a"), executor=executor)


def test_worker_processes_read_or_are_fed_every_format():
    paths = [
        save("a.jsonl", lines(0, 1, 2)),
        save("a.jsonl.gz", gzip.compress(lines(3).encode())),
        save("a.json", json.dumps(records(4))),
        save("a.csv", "text\n5\n"),
        parquet("a.parquet", records(6, 7, 8, 9), row_group_size=3),
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert column(paths, executor=executor, part_records=2) == list("0123456789")


def test_urls_are_read_through_fsspec(tmp_path):
    root = f"memory://{tmp_path.name}"
    for name, content in {"2.jsonl": lines("a").encode(), "10.jsonl.gz": gzip.compress(lines("b").encode())}.items():
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(content)
    assert column(root) == column(f"{root}/*") == ["a", "b"]
    assert column(Path(save("a.jsonl", lines("c"))).absolute().as_uri()) == ["c"]


def test_a_server_without_byte_ranges_will_do_and_a_token_stays_out_of_messages(tmp_path):
    pytest.importorskip("aiohttp")
    parquet("a.parquet", records("a", "b"), row_group_size=1)
    save("a.jsonl", lines("a") + "oops\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            assert column(f"{root}/a.parquet") == ["a", "b"]
            assert refusal(f"{root}/a.jsonl?token=secret").startswith(f"{root}/a.jsonl, line 2")
            assert "no file" in refusal(f"{root}/b.jsonl", kind=plait.Error)
        finally:
            server.shutdown()


@pytest.mark.parametrize("row_group_size", [3, 1000])
def test_parquet_rows_arrive_whether_or_not_a_row_group_fits_in_a_part(row_group_size):
    rows = [{"text": None if n == 17 else str(n), "nested": [{"n": n}], "image": b"\xff"} for n in range(25)]
    path = parquet("a.PARQUET", rows, row_group_size=row_group_size)
    assert column(path, "nested", on_error="skip", part_records=7) == [[{"n": n}] for n in range(25) if n != 17]
    assert [where for _, where, _ in skipped(path, part_records=7)] == ["a.PARQUET, row 17"]


def test_a_damaged_parquet_file_is_named():
    content = Path(parquet("a.parquet", records("a"))).read_bytes()
    assert "a.parquet: the file cannot be read as Parquet" in refusal(save("a.parquet", content[:-10]))


def test_a_misspelt_column_gets_the_nearest_even_where_unread_columns_are_left_out():
    rows = [{"id": 1, "txet": "a"}]
    for source in (rows, parquet("a.parquet", rows), save("a.json", json.dumps(rows))):
        assert "'txet'" in refusal(source)


def test_class_labels_keep_their_names():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "yes"])})
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features=features)
    dataset.to_parquet("a.parquet")
    for source in (dataset, dataset.with_format("pandas"), dataset.to_iterable_dataset(), "a.parquet"):
        assert column(source, "label_name", on_error="skip") == ["yes", "no"]
        assert column(source, "label") == [1, 0, -1]


def test_a_dataset_is_read_as_it_shows_itself():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"]})
    assert column(dataset.select([2, 0])) == ["c", "a"]
    assert column(dataset.with_transform(lambda rows: {"text": [text * 2 for text in rows["text"]]}))[0] == "aa"
    assert "['train']" in refusal(datasets.DatasetDict(train=dataset), kind=plait.SpecError)
    dataset.save_to_disk("saved")
    assert "load_from_disk" in refusal("saved", kind=plait.Error)


def test_arrays_and_tuples_are_lists_and_an_odd_object_matters_only_where_it_is_read():
    rows = [{"text": np.str_("a"), "x": (np.int64(1), np.ones(2, np.float32)), "odd": threading.Lock()}]
    assert column(rows, "x") == [[1, [1.0, 1.0]]]
    assert refusal(rows, "odd").startswith("record 0, field 'odd'")


def test_a_generator_is_consumed_once_even_if_it_reuses_its_dict():
    def generate():
        record = {}
        for number in range(9):
            record["text"] = str(number)
            yield record

    assert column(generate(), part_records=4) == list("012345678")


def test_map_gives_none_one_or_many_and_runs_once_in_the_caller():
    calls = []

    def expand(record):
        calls.append(threading.current_thread())
        return [None, {"text": "a"}, records("b", "c"), iter(records("d")), []][int(record["text"])]

    source = plait.Source(save("a.jsonl", lines(*range(5))), map=expand)
    assert column(source, part_records=2) == ["a", "b", "c", "d"]
    assert calls == [threading.current_thread()] * 5
    assert prepared(source).summary.dropped == 2


def test_the_cache_follows_what_map_returns_and_the_records_given_stay_as_they_were():
    rows = [{"body": "Owls"}]
    first = prepared(plait.Source(rows, map=lambda row: {"text": row.pop("body")})).path
    assert prepared(plait.Source(rows, map=lambda row: {"text": row["body"]})).path == first
    assert column(plait.Source(rows, map=lambda row: {"text": row["body"].upper()})) == ["OWLS"]


def test_a_failure_in_map_is_a_bad_record_with_its_origin():
    def generate(record):
        yield {"text": str(1 / int(record["text"]))}

    path = save("a.jsonl", lines(1, 0, 2))
    assert "a.jsonl, line 2: map raised ZeroDivisionError" in refusal(plait.Source(path, map=generate))
    assert skipped(plait.Source(path, map=generate)) == [(1, "a.jsonl, line 2", "map failed")]
    assert "The nearest is 'text'" in refusal(plait.Source(path, map=lambda record: record["txet"]))
    assert "Return a dict" in refusal(plait.Source(path, map=lambda record: record["text"]))
    assert "line 1, output 2" in refusal(plait.Source(path, map=lambda record: [record, {}]))


def test_a_list_may_hold_sources_with_options_of_their_own():
    sources = [
        plait.Source(save("a.tsv", "a\n"), columns=["text"]),
        save("b.jsonl", lines("b")),
        plait.Source(records("c")),
    ]
    assert column(sources) == ["a", "b", "c"]


def test_map_gets_a_line_that_is_no_object():
    path = save("a.jsonl", '["a", "b"]\n["c"]\n')
    assert column(plait.Source(path, map=lambda words: {"text": " ".join(words)})) == ["a b", "c"]
    assert "must be an object" in refusal(path)


def test_a_text_that_ends_on_a_files_name_is_no_list_of_paths():
    texts = ["Open your package.json", "Then save it"]
    assert column(plait.Source(save("a.txt", "\n".join(texts)), columns=["text"])) == texts
    save("my data.tsv", "a\n")
    assert column(plait.Source(save("a.txt", "my data.tsv\n"), columns=["text"])) == ["a"]


def test_a_chained_url_is_read(tmp_path):
    assert column(f"simplecache::file://{tmp_path / parquet('a.parquet', records('a'))}") == ["a"]


@pytest.fixture
def partitioned():
    for folder, text in (
        ("lang=en%20GB/label=1", "a"),
        ("lang=fr/label=__HIVE_DEFAULT_PARTITION__", "b"),
        ("_temporary/0", "c"),
    ):
        Path("run=1", folder).mkdir(parents=True)
        parquet(f"run=1/{folder}/part.parquet", records(text))
    return "run=1"


def test_hive_partitions_are_columns(partitioned):
    paths = sorted(Path(partitioned).glob("lang=*/*/*.parquet"))
    for source in (partitioned, f"{partitioned}/**/*.parquet", paths, plait.Source(partitioned, map=dict)):
        assert column(source, "lang") == ["en GB", "fr"]
    assert "'run': it is missing" in refusal(partitioned, "run")
    assert column(partitioned, "label") == ["1", None]
    Path(partitioned, "lang=en%20GB/label=1").rename(Path(partitioned, "lang=en%20GB/label=0"))
    assert column(partitioned, "label") == ["0", None]


def test_a_saved_dataset_dict_is_refused_with_the_way_to_load_it():
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(test=datasets.Dataset.from_list(records("a"))).save_to_disk("saved")
    for source in ("saved", "saved/**/*.json"):
        assert "saved')['test']" in refusal(source, kind=plait.Error)


def test_a_folders_partitions_are_read_to_the_bottom(tmp_path):
    for folder, text in (("data/lang=en/batch1", "a"), ("elsewhere", "b")):
        Path(folder).mkdir(parents=True)
        save(f"{folder}/part.jsonl", lines(text))
    Path("data/lang=fr").symlink_to(tmp_path / "elsewhere")
    assert column("data", "lang") == ["en", "fr"]


def test_datasets_in_a_list_follow_each_other_and_a_json_column_gives_its_texts():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list([{"text": 'a "b"'}, {"text": 4}], on_mixed_types="use_json")
    dataset.to_parquet("a.parquet")
    assert list(map(str, column([dataset, dataset, "a.parquet"]))) == ['a "b"', "4"] * 3
    with pytest.raises(plait.SpecError, match="cannot hold other Sources"):
        plait.Source([plait.Source("a.parquet")], map=dict)
