"""Class names as labels."""

import pytest
from support import BERT, plain, write_jsonl

import plait
from plait import Spec, Value, recipes


def rows(*labels):
    return [{"text": f"owl {number}", "label": label} for number, label in enumerate(labels)]


def labels_of(data):
    [batch] = plait.Loader(data, batch_size=99_999, shuffle=False, return_tensors="np")
    return batch["labels"].tolist()


def test_classes_are_found_sorted_and_held_by_the_datasets_spec(tmp_path):
    spec = recipes.text(BERT, label="label")
    path = write_jsonl(tmp_path / "train.jsonl", rows("sport", *["tech"] * 1500, "arts"))
    built, again = (plait.prepare(path, spec, out=tmp_path / "store", part_records=400) for _ in range(2))
    narrow = plait.prepare(path, recipes.text(BERT, label="label", pad_to_multiple_of=8), part_records=400)
    for data in (built, again, plait.load(tmp_path / "store"), narrow, narrow.with_spec(spec)):
        assert data.spec.fields["labels"].classes == ("arts", "sport", "tech")
        assert labels_of(data) == [1, *[2] * 1500, 0]
    assert labels_of(plait.prepare(rows("tech"), built.spec)) == [2]
    plait.Loader(plait.prepare(path, built.spec), batch_size=4).load_state_dict(
        plait.Loader(built, batch_size=4).state_dict()
    )
    with pytest.raises(plait.RecordError, match=r"'teck' is not among the 3 classes.*'tech'"):
        plait.prepare(rows("teck"), built.spec)


def test_numbers_stay_numbers_and_a_name_among_them_is_a_fault():
    spec = recipes.text(BERT, label="label")
    data = plait.prepare(rows(5, "2", True), spec)
    assert (labels_of(data), data.spec.fields["labels"].classes) == ([5, 2, 1], None)
    assert data.spec == Spec({"text": plait.Text("{text}", BERT), "labels": Value("label", "int64")}, main="text")
    with pytest.raises(plait.RecordError, match="not 'N/A'"):
        plait.prepare(rows("N/A", 1), spec)


def test_given_classes_keep_their_order_and_take_names_or_places():
    spec = recipes.text(BERT, label="label", classes=["pos", "neg"])
    assert labels_of(
        plait.prepare([*rows("neg", " pos", 1, "0"), {"text": "a", "label": 0, "label_name": "neg"}], spec)
    ) == [1, 0, 1, 0, 1]
    stars = recipes.text(BERT, label="label", classes=[1, 2, 3])
    assert labels_of(plait.prepare(rows(1, "3", 2.0), stars)) == [0, 2, 1]
    for wrong in (0, 7, ["x"]):
        with pytest.raises(plait.RecordError, match="not among"):
            plait.prepare(rows(wrong), stars)
    unlabelled = spec.for_inference().collate(rows(-1, None, "neg"), return_tensors="np")
    assert unlabelled["labels_mask"].tolist() == [False, False, True]


def test_several_classes_give_a_vector_of_floats():
    records, expected = rows(["b", "a"], [], "c"), [[1.0, 1.0, 0.0], [0.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
    data = plait.prepare(records, recipes.text(BERT, label="label"))
    given = recipes.text(BERT, label="label", classes=["a", "b", "c"]).collate(records, return_tensors="np")
    assert labels_of(data) == plain(given["labels"]) == expected
    assert given["labels"].dtype == "float32"
    assert labels_of(plait.prepare(rows("a"), data.spec)) == [[1.0, 0.0, 0.0]]
    for wrong, message in (([0, 1, 0], "ready vector"), ("['a', 'b']", "list written as text")):
        with pytest.raises(plait.RecordError, match=message):
            plait.prepare(rows(wrong), data.spec)


def test_two_classes_by_their_numbers_could_be_a_ready_vector():
    with pytest.raises(plait.RecordError, match="ready vector"):
        plait.prepare(rows([1, 0]), recipes.text(BERT, label="label", classes=["a", "b"]))


def test_a_truth_value_finds_its_class():
    assert labels_of(plait.prepare(rows(True, False), recipes.text(BERT, label="label", classes=["yes", "no"]))) == [
        0,
        1,
    ]


def test_the_spec_of_numbered_labels_lets_no_other_split_number_its_own_names(tmp_path):
    jobs = [
        (recipes.text(BERT, label="label"), rows(0), rows("pos")),
        (recipes.tagging(BERT), [{"tokens": ["a"], "tags": [0]}], [{"tokens": ["a"], "tags": ["O"]}]),
    ]
    for spec, numbered, named in jobs:
        for data in (plait.prepare(numbered, spec, out=tmp_path), plait.load(tmp_path)):
            with pytest.raises(plait.RecordError, match=r"'pos'|'O'"):
                plait.prepare(named, data.spec)


def test_numbers_that_follow_many_names_become_no_classes():
    spec, names = recipes.text(BERT, label="label"), ["neg", "pos"] * 500
    with pytest.raises(plait.SpecError, match="later numbers too, such as 0"):
        plait.prepare(rows(*names, 0), spec)
    with pytest.warns(UserWarning, match="Skipped 1 of"):
        assert plait.prepare(rows(*names, -1), spec, on_error="skip").spec.fields["labels"].classes == ("neg", "pos")


def test_one_batch_never_decides_the_classes():
    with pytest.raises(plait.SpecError, match=r"data\.spec"):
        recipes.text(BERT, label="label").collate(rows("a", "b"))


def test_datasets_that_number_their_classes_differently_are_not_joined_without_a_word():
    one, other = (plait.prepare(rows(*names), recipes.text(BERT, label="label")) for names in ("ab", "bc"))
    with pytest.raises(plait.SpecError, match=r"labels\.classes"):
        plait.concat([one, other])
    with pytest.warns(UserWarning, match="number the classes of 'labels' differently"):
        plait.mix({"one": one, "other": other})
