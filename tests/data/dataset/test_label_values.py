"""Values for each label lie at their labels' places, whatever layout they were collected in."""

import gc
import os
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from lengths import loader, on_ranks
from support import BERT, GPT2, SMOL, T5, plain
from views import (
    LAYOUTS,
    contents,
    flat_spec,
    group_spec,
    labelled,
    labelled_rows,
    labels_of,
    of_labels,
    stream,
    with_teacher,
)

import plait
from plait import Spec, recipes

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

TEXTS = [
    "Owls hunt at night.",
    "Ice floats, since water expands as it freezes, and so lakes freeze from the top.",
    "Hi!",
]
CHATS = [
    {"messages": [{"role": role, "content": text} for text in TEXTS[n:] for role in ("user", "assistant")]}
    for n in range(3)
]


def assert_in_place(batches, *, has_firsts=True, group=None):
    for batch in batches:
        wanted = of_labels(batch) * (labels_of(batch) != -100)[..., None]
        if not has_firsts:
            wanted[:, 0] = 0  # in other layouts, this is no label anyway
        np.testing.assert_array_equal((batch[group] if group else batch)["teacher"], wanted, strict=True)
        assert "teacher" not in batch.main


def collected(data, fn=of_labels, **options):
    return plait.collect(loader(data, batch_size=3), fn, per="label", **options)


@pytest.mark.parametrize(("spec", "group"), [(flat_spec, None), (group_spec, "g")])
def test_values_follow_their_labels_from_any_layout_into_any_other(spec, group):
    data = labelled(spec())
    for source in LAYOUTS:
        taught = with_teacher(data, data.with_spec(spec(**source)), group)
        for layout in LAYOUTS:
            batches = loader(taught.with_spec(spec(**layout)), batch_size=3, seed=1)
            assert_in_place(batches, has_firsts=source in ({}, {"width": 16}), group=group)


def test_each_record_has_the_outputs_at_its_labels_in_order():
    def fn(batch):
        labels = batch.pop("labels")
        return {"both": (labels, labels / 2), "absent": None}

    outputs = collected(labelled(flat_spec()), fn)
    wanted = [[label for label in row["labels"] if label != -100] if row else None for row in labelled_rows()]
    assert [each and each["both"][0].tolist() for each in outputs] == wanted
    whole, halves = outputs.unzip()["both"]
    assert (plain(list(whole)), plain(whole[1:3]), plain(halves[-1] * 2)) == (wanted, wanted[1:3], wanted[-1])
    assert [row[row != -100].tolist() for row in whole.stack()] == [own or [] for own in wanted]


@pytest.mark.parametrize(
    ("recipe", "rows", "options", "group"),
    [
        (recipes.chat, CHATS, {"turns": "split"}, None),
        (recipes.pretraining, [{"text": text} for text in TEXTS], {"max_length": 6}, None),
        (recipes.preference, [{"prompt": text, "chosen": text, "rejected": "No."} for text in TEXTS], {}, "pair"),
    ],
)
def test_recipes_with_several_rows_or_members(recipe, rows, options, group):
    padded, packed = (plait.prepare(rows, recipe(SMOL, layout=each, **options)) for each in ("padded", "packed"))
    assert_in_place(loader(with_teacher(packed, padded, group), batch_size=2), group=group)
    from_lists = padded.with_values({"teacher": iter(collected(padded, group=group))}, per="label", group=group)
    assert_in_place(loader(from_lists, batch_size=2), group=group)


def test_shifted_labels_share_their_values_with_unshifted_ones():
    plain_, shifted = (
        plait.prepare(CHATS, Spec({"chat": plait.Chat("messages", SMOL, shift=shift)})) for shift in (False, True)
    )
    assert "shift_labels" in next(iter(loader(shifted, batch_size=1)))
    assert_in_place(loader(with_teacher(shifted, plain_), batch_size=2))
    assert_in_place(loader(with_teacher(plain_, shifted), batch_size=2))


def test_an_encoder_decoder_keeps_its_first_label():
    data = plait.prepare([{"source": TEXTS[n], "target": TEXTS[n - 1]} for n in range(3)], recipes.seq2seq(T5))
    assert_in_place(loader(with_teacher(data), batch_size=2))
    with pytest.raises(plait.Error, match="no value for the first label"):
        data.with_values({"teacher": [own[1:] for own in collected(data)]}, per="label")


def test_values_follow_views_mixes_fillers_and_workers():
    one, other = with_teacher(labelled(flat_spec())), with_teacher(labelled(flat_spec(), seed=1))
    view = plait.concat([one.select([9, 1, 9, 4]), other]).split(0.2)[0]
    view = view.with_values({"weight": np.ones(len(view))})
    assert_in_place(loader(view, max_tokens=30))
    assert_in_place(loader(plait.mix({"one": one, "other": other}, temperature=2), batch_size=4))
    batches = [batch for each in on_ranks(one, 3, batch_size=1) for batch in each]
    assert any(batch.info.filler for batch in batches)
    assert_in_place(batches)
    assert contents(view, 1, num_workers=1, start_method="spawn") == contents(view, 1)


def test_values_from_all_members_serve_any_draw_and_those_from_one_draw_do_not():
    drawing = labelled(group_spec(2, "random"))
    taught = with_teacher(drawing, drawing.with_spec(group_spec()), "g")
    batches = loader(plait.concat([taught, taught]).select([14, 3, 0, 5]), batch_size=2)
    assert_in_place([*batches, *batches], group="g")
    with pytest.raises(plait.Error, match="no value for some members"):
        with_teacher(drawing, group="g")


@pytest.mark.parametrize("first", [0, 1])
def test_lists_may_have_or_lack_the_label_at_a_first_token(first):
    rows = [row and [[label, -label] for label in row["labels"][first:] if label != -100] for row in labelled_rows()]
    for layout in LAYOUTS[:3]:
        given = [np.array(row, np.int32) if row else [] for row in rows]
        data = labelled(flat_spec(**layout)).with_values({"teacher": given}, per="label")
        assert_in_place(loader(data, batch_size=4), has_firsts=not first)


def test_one_of_several_streams_is_chosen_by_name():
    data = labelled(Spec({"a": stream(), "b": stream(padding_side="left")}))
    with pytest.raises(plait.Error, match="Choose one with stream="):
        collected(data)
    taught = data.with_values({"t": collected(data, lambda batch: batch["b"]["labels"], stream="b")}, per="label")
    for batch in loader(taught, batch_size=4):
        np.testing.assert_array_equal(batch["t"], batch["b"]["labels"].clip(0))


@pytest.mark.newest  # packs need transformers 5
def test_a_teachers_log_probabilities_are_the_same_from_the_store_as_from_the_model(tmp_path):
    torch = pytest.importorskip("torch")
    from tiny import language_data, language_model, language_spec

    model, data = language_model().eval(), language_data(tmp_path, 9)
    outputs = plait.collect(
        plait.Loader(data, batch_size=4), lambda b: plait.ops.label_log_probs(model, b.main), per="label"
    )
    packed = data.with_values({"reference": outputs}, per="label").with_spec(language_spec(layout="packed"))
    for batch in plait.Loader(packed, max_tokens=30):
        torch.testing.assert_close(batch["reference"], plait.ops.label_log_probs(model, batch.main).detach())


def test_types_are_kept_and_bfloat16_takes_two_bytes(tmp_path):
    torch = pytest.importorskip("torch")
    kinds = {"half": torch.float16, "int": torch.int32, "brain": torch.bfloat16, "flag": torch.bool}
    data = labelled(flat_spec())

    def fn(batch):
        return {name: (batch["labels"] * 1.001).to(kind) for name, kind in kinds.items()}

    outputs = plait.collect(plait.Loader(data, batch_size=3), fn, per="label")
    assert {name: own.dtype for name, own in outputs[0].items()} == kinds
    saved = data.with_values(outputs.unzip(), per="label").save(tmp_path)
    for batch in plait.Loader(saved, batch_size=4):
        for name, wanted in fn({"labels": batch["labels"].clip(0)}).items():
            torch.testing.assert_close(batch[name], wanted.float() if name == "brain" else wanted, rtol=0, atol=0)
    assert np.dtype("V2") in [np.load(path).dtype for path in tmp_path.rglob("*.npy")]


def test_memory_never_holds_all_the_values(tmp_path):
    rows = [{"ids": [n] * 12, "labels": [n] * 12} for n in range(500)]
    data, size = plait.prepare(rows, flat_spec()), 500 * 12 * 4096 * 4
    tracemalloc.start()
    try:
        outputs = collected(data, lambda batch: np.broadcast_to(np.float32(1), (*batch["labels"].shape, 4096)))
        taught = [data.with_values({"teacher": given}, per="label") for given in (outputs, iter(outputs))]
        view = pickle.loads(pickle.dumps(plait.concat(taught).split(0.6)[0].with_spec(flat_spec(layout="packed"))))
        saved = pickle.loads(pickle.dumps(view.save(tmp_path).select(range(300))))
        assert next(iter(loader(saved, batch_size=2)))["teacher"].sum() == 22 * 4096
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


def test_the_files_go_with_their_last_user_and_a_killed_runs_go_with_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path))
    code = "import os, views; data = views.with_teacher(views.labelled(views.flat_spec())); os._exit(0)"
    paths = os.pathsep.join([str(Path(__file__).parents[2]), str(Path(plait.__file__).parents[1])])
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "PYTHONPATH": paths}, check=True)
    [abandoned] = tmp_path.glob("plait-values-*")

    view = with_teacher(labelled(flat_spec())).select([0, 1])
    pickled = pickle.dumps(view)
    [folder], copy = tmp_path.glob("plait-values-*"), pickle.loads(pickled)
    assert folder != abandoned
    del view
    gc.collect()
    assert_in_place(loader(pickle.loads(pickled), batch_size=2))
    del copy
    gc.collect()
    assert not folder.exists()
    with pytest.raises(plait.StoreError, match=r"Keep them with data\.save"):
        pickle.loads(pickled)


def test_ranks_get_all_values_whether_or_not_they_share_a_disk(tmp_path):
    pytest.importorskip("torch")
    from tiny import torchrun

    torchrun("label_values.py", tmp_path, ranks=3)
    assert contents(plait.load(tmp_path / "saved")) == contents(with_teacher(labelled(flat_spec())))


def test_values_of_other_tokens_labels_or_records_are_refused():
    data, rows = labelled(flat_spec()), labelled_rows()
    rows[5]["labels"] = rows[5]["labels"][::-1]
    cut = Spec({"a": plait.Tokens("ids", aligned={"labels": "labels"}, max_length=8, cut="middle")}, main="a")
    for source, message in [
        (plait.prepare(rows, flat_spec(), on_error="skip"), "other tokens or labels, first in record 5"),
        (labelled(cut), "collected from a dataset"),
        (labelled(flat_spec(), seed=1), "collected from other records"),
    ]:
        with pytest.raises(plait.Error, match=message):
            with_teacher(data, source)


def test_labels_that_are_drawn_or_missing_have_no_values():
    rows = [{"text": text} for text in TEXTS]
    for data, message in [
        (plait.prepare(rows, recipes.masked_lm(BERT)), "drawn afresh each epoch"),
        (plait.prepare(rows, recipes.text(GPT2)), "no stream with labels"),
        (labelled(group_spec()), "Pass group='g'"),
    ]:
        with pytest.raises(plait.Error, match=message):
            collected(data)
        with pytest.raises(plait.Error, match=message):
            data.with_values({"teacher": [[1]] * 3}, per="label")


@pytest.mark.parametrize(
    ("name", "given", "per", "message"),
    [
        ("t", lambda outputs: outputs, None, "Pass per='label' here too"),
        ("t", lambda outputs: outputs, "token", "per cannot be"),
        ("labels", lambda outputs: outputs, "label", "holds 'labels' already"),
        ("position_ids", lambda outputs: outputs, "label", "a model would take it"),
        ("t", lambda outputs: outputs[1:], "label", "None for record 1"),
        ("t", lambda outputs: outputs[:-1], "label", "It has 11"),
        ("t", lambda outputs: [*outputs, []], "label", "It has more"),
        ("t", lambda outputs: [*outputs[:-1], np.ones((11, 2))], "label", "11 values for record 11"),
        ("t", lambda outputs: [*outputs[:-1], [1]], "label", "one shape"),
        ("t", lambda outputs: [[np.nan]] * 12, "label", "NaN for a label of record 0"),
        ("t", lambda outputs: [1] * 12, "label", "one number"),
    ],
)
def test_values_that_do_not_fit_are_refused(name, given, per, message):
    data = labelled(flat_spec())
    with pytest.raises(plait.Error, match=message):
        data.with_values({name: given(collected(data))}, per=per)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda batch: batch["labels"][:, 1:], "starts with the labels' shape"),
        (lambda batch: batch["labels"].tolist(), "a tensor or an array"),
        (lambda batch: None, "must return"),
        (lambda batch: (batch["labels"], batch["labels"]), r"outputs\.unzip"),
        (lambda batch: np.where(batch["labels"] == -100, 0, np.nan), "NaN for a label"),
    ],
)
def test_outputs_that_do_not_fit_are_refused(fn, message):
    data = labelled(flat_spec())
    with pytest.raises(plait.Error, match=message):
        data.with_values({"t": collected(data, fn)}, per="label")
