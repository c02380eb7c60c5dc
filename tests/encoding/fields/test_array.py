import json
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import plain, write_jsonl

import plait
from plait import Array, Group, Spec, Take, Tokens, Value

SPEC = Spec({"audio": Array("frames", "float32", shape=(None, 3)), "id": Value("id", "int64")})


def records(count=24, width=3):
    rng = np.random.default_rng(0)
    shapes = [(rng.integers(1, 20), width) for _ in range(count)]
    return [{"id": id, "frames": rng.normal(size=shape).astype(np.float32)} for id, shape in enumerate(shapes)]


def collated(field, *values):
    return Spec({"x": field}).collate([{"a": value} for value in values], return_tensors="np")


def check(batches, given):
    """Hold the batches to arrays that are padded by hand, and return the records' ids."""
    seen = []
    for batch in batches:
        own = [given[id]["frames"] for id in batch["id"]]
        longest = max(map(len, own))
        assert batch["audio"]["values"].dtype == np.float32
        assert plain(batch["audio"]) == {
            "values": [each.tolist() + [[0] * 3] * (longest - len(each)) for each in own],
            "mask": [[1] * len(each) + [0] * (longest - len(each)) for each in own],
        }
        assert batch["audio"]["mask"].size <= 48
        seen += batch["id"].tolist()
    return seen


def loader(data, **options):
    return plait.Loader(data, max_tokens=48, return_tensors="np", **options)


@pytest.mark.parametrize(
    "way", ["store", "view", "saved", "joined", "mix", "workers", "streaming file", "streaming store"]
)
def test_every_way_to_a_batch_gives_each_array_once_within_the_budget_and_resumes(tmp_path, way):
    given = records()
    path = write_jsonl(tmp_path / "train.jsonl", plain(given))
    data = plait.prepare(path, SPEC, out=tmp_path / "store")
    halves = {"a": plait.prepare(given[:12], SPEC), "b": plait.prepare(given[12:], SPEC)}
    data.select(range(23, -1, -1)).save(tmp_path / "saved")
    data = {
        "view": lambda: data.select(range(23, -1, -1)),
        "saved": lambda: plait.load(tmp_path / "saved"),
        "joined": lambda: plait.concat(list(halves.values())),
        "mix": lambda: plait.mix(halves),
        "streaming file": lambda: plait.prepare(path, SPEC, streaming=True, slice_bytes=2000),
        "streaming store": lambda: plait.load(tmp_path / "store", streaming=True),
    }.get(way, lambda: data)()
    options = {"num_workers": 1, "start_method": "spawn"} if way == "workers" else {}
    whole = check(loader(data, **options), given)
    assert sorted(whole) == list(range(24))

    first, resumed = loader(data), loader(data)
    start = check((batch for _, batch in zip(range(2), first, strict=False)), given)
    resumed.load_state_dict(first.state_dict())
    assert start + check(resumed, given) == whole


@pytest.mark.parametrize("count", ["padded", "distinct"])
def test_a_budget_counts_frames_with_tokens_and_refuses_a_record_over_it(count):
    spec = Spec({"audio": SPEC.fields["audio"], "text": Tokens("ids")})
    given = [record | {"ids": [record["id"]] * 4} for record in records()]
    data = plait.prepare(given, spec)
    for batch in [*loader(data, count=count), *plait.micro_batches(given, spec, max_tokens=48, return_tensors="np")]:
        assert batch["audio"]["mask"].sum() + batch["text"]["attention_mask"].sum() <= 48
    assert data.lengths("audio.values").tolist() == [len(record["frames"]) for record in given]
    with pytest.raises(plait.Error, match="max_tokens"):
        plait.Loader(data, max_tokens=16, count=count)


@pytest.mark.parametrize("shape", [(None,), (2, None), (2, None, 3), (2, 3, None)])
@pytest.mark.parametrize("dtype", ["bool", "int16", "float16"])
def test_any_one_axis_may_vary(shape, dtype):
    rng = np.random.default_rng(0)
    short, long = (rng.integers(0, 2, [size or length for size in shape]) for length in (1, 4))
    batch = collated(Array("a", dtype, shape), short, long.tolist())
    padded = np.pad(short, [(0, 0 if size else 3) for size in shape])
    assert batch["values"].dtype == dtype
    assert plain(batch) == {"values": [padded.tolist(), long.tolist()], "mask": [[1, 0, 0, 0], [1] * 4]}


@pytest.mark.parametrize("table", [None, "clips"])
def test_members_of_a_group_have_arrays_too(table):
    clips = range(6) if table else records(6)
    given = [{"clips": clips[start : start + 3]} for start in (0, 3)]
    spec = Spec({"g": Group(Take("clips", 2, pick="random", table=table), {"audio": SPEC.fields["audio"]})})
    batches = loader(plait.prepare(given, spec, tables={table: records(6)} if table else None))
    for batch in (batch for _ in range(3) for batch in batches):
        numbers = 3 * batch.info.records.repeat(2) + batch.info.members["g"]
        check([batch["g"] | {"id": numbers}], records(6))


def test_numbers_are_read_as_a_value_reads_them():
    nested = np.empty(1, object)  # as pandas has a list of lists from Parquet
    nested[0] = np.array([1, 2])
    given = [[1, 2]], ((1.0, 2.0),), [["1", " 2"]], [np.array([1, 2])], nested, np.array([[1], [2]]).T, [[True, 2]]
    assert collated(Array("a", "uint8", (None, 2)), *given)["values"].tolist() == [[[1, 2]]] * len(given)


@pytest.mark.parametrize("way", ["store", "streaming", "renamed", "mapped"])
@pytest.mark.parametrize("kind", [pa.list_(pa.list_(pa.float32())), pa.large_list(pa.list_(pa.float64(), 3))])
def test_lists_in_parquet_give_the_same_arrays(tmp_path, kind, way):
    given, name = records(), "mel" if way == "renamed" else "frames"
    table = pa.table({name: pa.array([each["frames"].tolist() for each in given], kind), "id": range(24)})
    pq.write_table(table, tmp_path / "train.parquet", row_group_size=10)
    options = {"renamed": {"rename": {"frames": "mel"}}, "mapped": {"map": dict}}.get(way, {})
    data = plait.prepare(plait.Source(tmp_path / "train.parquet", **options), SPEC, streaming=way == "streaming")
    assert sorted(check(loader(data), given)) == list(range(24))


def test_bad_lists_in_parquet_are_bad_records(tmp_path):
    cells = [[[1, 2], [3]], [[1, 2, 3], [4], [5, 6]], [[1, None]], [[1, 2], None], None, [], [[]], [[7, 8]]]
    pq.write_table(pa.table({"a": cells}), tmp_path / "train.parquet")
    with pytest.warns(UserWarning, match="Skipped 7"):
        data = plait.prepare(tmp_path / "train.parquet", Spec({"x": Array("a", "int8", (None, 2))}), on_error="skip")
    assert [batch["values"].tolist() for batch in loader(data)] == [[[[7, 8]]]]


@pytest.mark.newest
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_arrows_tensors_keep_their_shape(tmp_path, axes):
    tensors = np.arange(12).reshape(2, 2, 3).transpose(axes)
    pq.write_table(pa.table({"a": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)}), tmp_path / "train.parquet")
    data = plait.prepare(tmp_path / "train.parquet", Spec({"x": Array("a", "int8", (None, tensors.shape[2]))}))
    assert [batch["values"].tolist() for batch in loader(data, shuffle=False)] == [tensors.tolist()]


@pytest.mark.newest
def test_datasets_arrays_are_taken_and_its_audio_and_video_refused(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"id": datasets.Value("int64"), "frames": datasets.Array2D((None, 3), "float32")})
    dataset = datasets.Dataset.from_list(records(), features)
    dataset.to_parquet(tmp_path / "train.parquet")
    for source in (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset(), tmp_path / "train.parquet"):
        assert sorted(check(loader(plait.prepare(source, SPEC)), records())) == list(range(24))

    for kind in (datasets.Audio, datasets.Video):
        info = datasets.DatasetInfo(features=datasets.Features({"a": kind()}))
        media = datasets.Dataset(pa.table({"a": [{"bytes": b"RIFF", "path": "owl.wav"}]}), info)
        with pytest.raises(plait.RecordError, match="no audio and no video"):
            plait.prepare(media, Spec({"x": Array("a", "float32")}))


def test_a_store_is_of_the_numbers_that_each_record_had_when_it_came():
    def reusing_one_buffer(last):
        buffer = np.zeros(2)
        for number in (1, last):
            buffer[1] = number
            yield {"a": buffer}

    for last in (2, 3):
        [batch] = loader(plait.prepare(reusing_one_buffer(last), Spec({"x": Array("a", "int8")})), shuffle=False)
        assert batch["values"].tolist() == [[0, 1], [0, last]]


def test_tensors_of_any_kind_are_taken():
    torch = pytest.importorskip("torch")
    ones, spec = torch.ones(2, 3), Spec({"x": Array("a", "float32", (None, 3))})
    given = [{"a": each} for each in (ones, ones.bfloat16(), ones.clone().requires_grad_(), list(ones.bfloat16()))]
    [stored] = plait.Loader(plait.prepare(given, spec), batch_size=4)
    assert spec.collate(given)["values"].tolist() == stored["values"].tolist() == [ones.tolist()] * 4


@pytest.mark.parametrize(
    ("dtype", "value", "words"),
    [
        ("float32", [[1, 2, 3]], r"shape \(None, 2\), not \(1, 3\)"),
        ("float32", np.ones((2, 5)), r"declare shape=\(2, None\)"),
        ("float32", np.ones((1, 5, 2)), "batch of one"),
        ("float32", 3.5, r"not \(\)"),
        ("float32", [[1, 2], [3]], "differ in length"),
        ("float32", [], "empty"),
        ("float32", None, "empty"),
        ("float32", np.array([[1, 2], [np.nan, 0]]), r"at \[1, 0\] must be a finite number"),
        ("float32", [[1, None]], r"at \[0, 1\]"),
        ("float32", [[1, "two"]], "not 'two'"),
        ("float16", [[1, 1e6]], "fits float16"),
        ("int8", [[1, 300]], "fits int8"),
        ("int64", np.array([[1, 2.5]]), "whole number"),
        ("bool", [[1, 2]], "0 or 1"),
        ("float32", "[[1, 2]]", "written as text"),
        ("float32", {"mel": [[1, 2]]}, "column.key"),
        ("float32", b"RIFF", "no audio and no video"),
        ("float32", "owl.wav", "no audio and no video"),
        ("float32", {"array": [0.5], "sampling_rate": 16000}, "no audio and no video"),
    ],
)
def test_a_bad_array_is_a_bad_record(dtype, value, words):
    spec, given = Spec({"x": Array("a", dtype, (None, 2))}), [{"a": [[0, 1]]}, {"a": value}, {"a": [[1, 1]]}]
    for encode in (spec.collate, lambda given: plait.prepare(given, spec)):
        with pytest.raises(plait.RecordError, match=words) as caught:
            encode(given)
        assert (caught.value.where, caught.value.field) == ("record 1", "a")
    with pytest.warns(UserWarning, match="Skipped"):
        [batch] = loader(plait.prepare(given, spec, on_error="skip"), shuffle=False)
    assert batch["values"].tolist() == [[[0, 1]], [[1, 1]]]


@pytest.mark.parametrize(("cut", "kept"), [("end", [1, 2, 3]), ("start", [3, 4, 5]), ("middle", [1, 2, 5])])
def test_a_long_array_is_cut_only_if_asked_and_then_counted(cut, kept):
    given = [{"a": [[1, 2, 3, 4, 5]]}, {"a": [[6, 7, 8]]}]
    data = plait.prepare(given, Spec({"x": Array("a", "int8", (1, None), max_length=3, cut=cut)}))
    [batch] = plait.Loader(data, batch_size=2, shuffle=False, return_tensors="np")
    assert (batch["values"].tolist(), data.summary.cut) == ([[kept], [[6, 7, 8]]], 1)
    with pytest.raises(plait.RecordError, match="length is 5, and the limit is 3"):
        plait.prepare(given, Spec({"x": Array("a", "int8", (1, None), max_length=3)}))


def test_an_optional_array_has_no_length_where_it_is_missing():
    field = Array("a", "float32", (2, None), optional=True)
    assert collated(field, None, [[1], [2]], [], float("nan"), "")["mask"].tolist() == [[0], [1], [0], [0], [0]]
    [batch] = loader(plait.prepare([{"b": 1}], Spec({"x": field})))
    assert batch["values"].shape == (1, 2, 0)


@pytest.mark.parametrize(
    "options",
    [{"shape": (3, 80)}, {"shape": (None, None)}, {"shape": 80}, {"shape": (None, -1)}, {"cut": "end"}, {"size": 3}],
)
def test_options_that_cannot_work_are_refused(options):
    with pytest.raises(plait.SpecError, match=next(iter(options))):
        Array("a", "float32", **options)


def test_a_value_points_to_it():
    with pytest.raises(plait.RecordError, match=r"plait\.Array"):
        collated(Value("a", "float32", size=2), [[1, 2], [3, 4]])


def test_it_is_saved_and_keyed_by_its_name_and_options_alone(tmp_path):
    SPEC.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "spec.json").read_text())["fields"]["mapping"]["audio"]
    assert saved == {"Array": {"column": "frames", "dtype": "float32", "shape": [None, 3]}}
    assert Spec.from_pretrained(tmp_path) == SPEC

    path = write_jsonl(tmp_path / "train.jsonl", plain(records(3)))
    code = """
import sys, numpy, plait
plait.__version__ = numpy.__version__ = "99"
plait.Array.lengths = lambda self, stored: {"values": stored["frames"].lengths + 0}
print(plait.prepare(sys.argv[1], plait.Spec.from_pretrained(sys.argv[2])).path)
"""
    later_release = subprocess.check_output([sys.executable, "-c", code, path, tmp_path], text=True)
    assert later_release.strip() == str(plait.prepare(path, SPEC).path)


@dataclass(frozen=True)
class Doubled(Array):
    def lay_out(self, stored, keys):
        return 2 * super().lay_out(stored, keys)["values"]


def test_a_class_derived_from_it_is_saved_as_the_users_own(tmp_path):
    Spec({"x": Doubled("a", "int8")}).save_pretrained(tmp_path)
    assert plain(Spec.from_pretrained(tmp_path).collate([{"a": [1, 2]}], return_tensors="np")) == {"x": [[2, 4]]}


def test_inspect_shows_its_lengths():
    assert "audio.values" in str(plait.inspect(plait.prepare(records(), SPEC)))


def test_a_large_whole_number_beside_a_float_stays_exact():
    spec, records = Spec({"x": Array("x", "int64")}), [{"x": [2**53 + 1, 1.0]}]
    [loaded] = plait.Loader(plait.prepare(records, spec), batch_size=1, return_tensors="np")
    for batch in (loaded, spec.collate(records, return_tensors="np")):
        assert batch["values"].tolist() == [[2**53 + 1, 1]]


@pytest.mark.parametrize("wrap", [lambda row: row[None], lambda row: [row]])
def test_masked_entries_are_refused(wrap):
    spec = Spec({"x": Array("x", "int64", shape=(None, 2))})
    masked, whole = ({"x": wrap(np.ma.array([1, 2], mask=[0, last]))} for last in (1, 0))
    assert spec.collate([whole], return_tensors="np")["values"].tolist() == [[[1, 2]]]
    with pytest.raises(plait.RecordError, match="masked"):
        spec.collate([masked], return_tensors="np")
    with pytest.raises(plait.RecordError, match=r"masked|not None"):
        plait.prepare([masked], spec)
