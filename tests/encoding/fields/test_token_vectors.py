"""A vector for each token, in `Tokens(aligned=)`."""

import json
import math
import random
import shutil

import numpy as np
import pytest
from pinned import FIXTURES
from support import plain

import plait
from plait import Group, Spec, Take, Tokens, Value

BOX = {"box": Value("box", "int32", size=2)}


def boxes(ids):
    return [[id, -id] for id in ids]


@pytest.mark.parametrize("seed", range(12))
def test_vectors_stay_with_their_tokens(seed):
    rng = random.Random(seed)
    layout = [{}, {"padding_side": "left"}, {"layout": "packed", "pad_to_multiple_of": 4}][seed % 3]
    stream = Tokens(aligned=BOX, max_length=5, cut=rng.choice(["end", "start", "middle"]), **layout)
    spec = Spec({"x": stream, "g": Group([Take({"input_ids": "lists", "box": "boxes"})], {"x": stream})})
    records = []
    for _ in range(12):
        own, *lists = (rng.sample(range(1, 999), rng.randint(0, 8)) for _ in range(rng.randint(2, 4)))
        convert = rng.choice([list, np.array])
        records.append({"input_ids": convert(own), "box": convert(boxes(own)), "lists": lists})
        records[-1]["boxes"] = list(map(boxes, lists))
    data = plait.concat([plait.prepare(half, spec, part_records=4) for half in (records[:6], records[6:])])
    for batch in [spec.collate(records, return_tensors="np"), *plait.Loader(data, batch_size=5, return_tensors="np")]:
        for found in (batch["x"], batch["g"]["x"]):
            assert found["box"].dtype == np.int32
            assert found["box"].tolist() == list(map(boxes, found["input_ids"].tolist()))


def test_labels_may_be_vectors():
    spec = Spec({"x": Tokens(aligned={"labels": Value("labels", "float32", size=2)})})
    records = [{"input_ids": [5, 6], "labels": [[-100, -100], [0, -math.inf]]}, {"input_ids": [7], "labels": [[1, 0]]}]
    data = plait.prepare(records, spec)
    assert plait.inspect(data).to_dict()["streams"][0]["supervised_tokens"] == 2
    assert spec.collate(records, return_tensors="np")["labels"][1].tolist() == [[1, 0], [-100, -100]]


@pytest.mark.parametrize("box", [[1, 2], [[1, 2], [3]], np.ones((2, 3), int), [[1, 2], [3, 0.5]], [[1, 2]]], ids=str)
def test_other_shapes_are_refused(box):
    records = [{"input_ids": [5], "box": np.ones((1, 2), int)}, {"input_ids": [5, 6], "box": box}]
    with pytest.raises(plait.RecordError, match=r"record 1, field 'box'.*a vector of 2 numbers for each token"):
        Spec({"x": Tokens(aligned=BOX)}).collate(records, return_tensors="np")


@pytest.mark.parametrize("options", [{"classes": ["a", "b"]}, {"find_classes": True, "multi_label": True}])
def test_classes_are_refused(options):
    with pytest.raises(plait.SpecError, match="can have no classes"):
        Tokens(aligned={"tag": Value("tag", "int64", **options)})


def test_only_a_spec_with_aligned_vectors_is_saved_as_version_2(tmp_path):
    for version, aligned in [(1, {"box": "box"}), (2, BOX)]:
        spec = Spec({"x": Tokens(aligned=aligned)})
        spec.save_pretrained(tmp_path)
        assert json.loads((tmp_path / "spec.json").read_text())["version"] == version
        assert Spec.from_pretrained(tmp_path) == spec


def test_a_store_from_when_size_and_classes_had_no_effect_gives_what_it_gave(tmp_path):
    data = plait.load(shutil.copytree(FIXTURES / "ignored_options", tmp_path / "store"), verify=True)
    records = [{"input_ids": [5, 6], "w": [0.5, 1], "tag": [1, 7]}, {"input_ids": [7], "w": [2], "tag": [0]}]
    (stored,) = plait.Loader(data, batch_size=2, shuffle=False, return_tensors="np")
    for batch in (stored, data.spec.collate(records, return_tensors="np")):
        assert plain([batch["w"], batch["tag"], batch["kind"]]) == [[[0.5, 1], [2, 0]], *[[[1, 7], [0, 0]]] * 2]


def test_a_saved_spec_of_version_2_keeps_its_vectors():
    spec = plait.Spec.from_pretrained(FIXTURES / "version_2" / "spec")
    batch = spec.collate([{"input_ids": [5, 6], "box": [[0, 1], [2, 3]]}], return_tensors="np")
    assert plain(batch["box"]) == [[[0, 1], [2, 3]]]
