"""Class names as labels."""

import itertools
import unicodedata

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


def test_datasets_that_number_their_classes_differently_are_not_joined():
    one, other, more = (plait.prepare(rows(*names), recipes.text(BERT, label="label")) for names in ("ab", "bc", "abc"))
    with pytest.raises(plait.SpecError, match=r"labels\.classes"):
        plait.concat([one, other])
    with pytest.raises(plait.SpecError, match=r"number the classes of 'labels' differently.*separate=True"):
        plait.mix({"one": one, "other": other})
    for mixed in (plait.mix({"one": one, "other": other}, separate=True), plait.mix({"one": one, "more": more})):
        assert len(plait.Loader(mixed, batch_size=8)) == 2


def test_a_spec_that_has_found_classes_finds_no_others(tmp_path):
    spec = recipes.text(BERT, label="label")
    early_twin = spec.for_inference()
    plait.prepare(rows("b", "c"), recipes.text(BERT, label="label"))  # a store that is there already changes nothing
    train = plait.prepare(rows("a", "b", "c"), spec)
    for other, names in itertools.product((spec, early_twin), ("bc", "abcd")):
        with pytest.raises(plait.SpecError, match=r"found the classes \['a', 'b', 'c'\].*data\.spec"):
            plait.prepare(rows(*names), other, on_error="skip")
    assert labels_of(plait.prepare(rows("c", "b", "a"), spec)) == [2, 1, 0]
    assert plait.prepare(rows("a", "b", "c"), spec).path == train.path
    assert spec.collate(rows("c"), return_tensors="np")["labels"].tolist() == [2]
    spec.save_pretrained(tmp_path)
    assert Spec.from_pretrained(tmp_path) == train.spec


@pytest.mark.parametrize("stray", ["Not spam", "not spam.", "not_spam", '"not spam"', "N/A", "#N/A", "null", "-"])
def test_a_stray_spelling_or_a_word_for_nothing_is_a_bad_record_and_no_class(stray):
    records = rows(stray, "not spam", "spam", "not spam")
    with pytest.raises(plait.RecordError, match=r"record 0.*list it in classes="):
        plait.prepare(records, recipes.text(BERT, label="label"))
    with pytest.warns(UserWarning, match="Skipped 1 of"):
        data = plait.prepare(records, recipes.text(BERT, label="label"), on_error="skip")
    assert data.spec.fields["labels"].classes == ("not spam", "spam")
    meant = recipes.text(BERT, label="label", classes=["not spam", "spam", stray])
    assert labels_of(plait.prepare(records, meant)) == [2, 0, 1, 0]


def test_names_that_are_only_close_stay_classes_and_accents_have_one_form():
    names = ["$", "$,", "$.", "''", ".", "C", "C#", "C++", "PRP", "PRP$", "``", "none", "sûr"]
    data = plait.prepare(rows(*names, unicodedata.normalize("NFD", "sûr")), recipes.text(BERT, label="label"))
    assert list(data.spec.fields["labels"].classes) == names


@pytest.mark.parametrize("scores", [("0,5", "1,5"), ("50%", "7%"), ("low", "medium", "high")])
def test_scores_in_words_get_no_numbers_from_the_alphabet(scores):
    with pytest.raises(plait.RecordError, match="must be a finite number"):
        plait.prepare(rows(*scores), recipes.text(BERT, label="label", label_dtype="float32"))


def test_a_float_label_may_be_one_of_two_classes():
    assert labels_of(plait.prepare(rows("spam", "ham"), recipes.text(BERT, label="label", label_dtype="float32"))) == [
        1,
        0,
    ]


def test_minus_one_is_no_label_unless_it_is_said_to_be_one():
    spec = recipes.text(BERT, label="label")
    with pytest.raises(plait.RecordError, match=r"record 1.*without a label"):
        plait.prepare(rows(0, -1, 1), spec)
    with pytest.raises(plait.RecordError, match="the labels are -1 and 1"):
        plait.prepare(rows(*[-1, 1] * 10), spec, on_error="skip")
    unlabelled = spec.for_inference().collate(rows(-1, None, 1), return_tensors="np")
    assert (plain(unlabelled["labels"]), plain(unlabelled["labels_mask"])) == ([-100, -100, 1], [False, False, True])
    assert labels_of(plait.prepare(rows("-1", 1), recipes.text(BERT, label="label", classes=[-1, 1]))) == [0, 1]
    assert labels_of(plait.prepare(rows(-1, 1), recipes.text(BERT, label="label", label_dtype="float32"))) == [-1, 1]


@pytest.mark.parametrize("label", [1, "b"])
def test_a_filler_has_no_class_to_learn(label):
    data = plait.prepare(rows(label), recipes.text(BERT, label="label"))
    for view in (data, data.with_values({"labels": [1]})):
        [filler] = plait.Loader(view, batch_size=1, rank=1, world_size=2, return_tensors="np")
        assert plain(filler["labels"]) == [-100]
    assert labels_of(data) != [-100]


def test_an_empty_file_is_called_empty(tmp_path):
    (tmp_path / "empty.csv").write_text("text,label\n")
    with pytest.raises(plait.RecordError, match="holds no records"):
        plait.prepare(tmp_path / "empty.csv", recipes.text(BERT, label="label"))


def test_the_report_lists_the_classes_with_their_numbers_and_shares():
    texts = plait.prepare(rows("owl", "<b>", "owl", "owl"), recipes.text(BERT, label="label"))
    tags = plait.prepare([{"tokens": ["a", "b"], "tags": ["O", "B-PER"]}], recipes.tagging(BERT))
    assert "0 <b> (25%); 1 owl (75%)" in plait.inspect(texts).to_text(color=False)
    assert "0 &lt;b&gt; (25%)" in plait.inspect(texts).to_html()
    assert "0 B-PER (50%); 1 O (50%)" in plait.inspect(tags).to_text(color=False)


def class_labels(names, *numbers):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_list(rows(*numbers)).cast_column("label", datasets.ClassLabel(names=names))


@pytest.mark.parametrize("as_file", [False, True])
def test_a_class_label_column_gives_its_classes_in_its_own_order(as_file, tmp_path):
    def source(names, *numbers):
        if not as_file:
            return class_labels(names, *numbers)
        class_labels(names, *numbers).to_parquet(path := tmp_path / f"{'-'.join(names)}.parquet")
        return path

    spec = recipes.text(BERT, label="label")
    one, other = source(["pos", "neg", "unused"], 1, 0), source(["unused", "neg", "pos"], 1, 2)
    train = plait.prepare(one, spec)
    assert train.spec.fields["labels"].classes == ("pos", "neg", "unused")
    assert labels_of(train) == labels_of(plait.prepare(other, spec)) == [1, 0]
    assert labels_of(plait.prepare([one, other], recipes.text(BERT, label="label"))) == [1, 0, 1, 0]
    with pytest.raises(plait.SpecError, match=r"labels\.classes"):
        plait.concat([train, plait.prepare(other, recipes.text(BERT, label="label"))])
    with pytest.raises(plait.SpecError, match="one number stands for several"):
        plait.prepare([one, source(["arts", "sport"], 0, 1)], recipes.text(BERT, label="label"))


def test_a_label_that_map_has_changed_loses_its_old_name():
    def changed(change):
        return plait.Source(
            class_labels(["bad", "good", "great"], 0, 1, 2), map=lambda row: row | {"label": change(row["label"])}
        )

    merged = plait.prepare(changed(lambda label: min(label, 1)), recipes.text(BERT, label="label"))
    assert (labels_of(merged), merged.spec.fields["labels"].classes) == ([0, 1, 1], None)
    spec = recipes.text(BERT, label="label", classes=["bad", "good", "great"])
    assert labels_of(plait.prepare(changed(lambda label: 2 - label), spec)) == [2, 1, 0]


def test_class_labels_that_are_named_by_numbers_stay_as_they_are():
    data = plait.prepare(class_labels(["1", "2", "3"], 0, 2), recipes.text(BERT, label="label"))
    assert (labels_of(data), data.spec.fields["labels"].classes) == ([0, 2], None)


def test_tags_follow_their_names():
    datasets = pytest.importorskip("datasets")
    source = datasets.Dataset.from_dict({"tokens": [["a", "b"]], "tags": [[1, 0]]})
    source = source.cast_column("tags", datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER", "I-PER"])))
    found = plait.prepare(source, recipes.tagging(BERT))
    assert (found.spec.fields["labels"].classes, labels_of(found)) == (("O", "B-PER", "I-PER"), [[-100, 1, 0, -100]])
    assert labels_of(plait.prepare(source, recipes.tagging(BERT, classes=["B-PER", "O"]))) == [[-100, 0, 1, -100]]
