"""Declaring, saving and loading a spec, and the batch that it gives."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
from support import BERT, GPT2, plain, tokenizer

import plait
from plait import Chunks, Group, Packed, Positions, Slot, Spec, Take, Text, Tokens, Value

RECORDS = [{"ids": [5, 6], "y": 1, "name": {"first": "Ada"}}, {"ids": [7], "y": 0, "name": {"first": None}}]


def test_the_main_streams_keys_sit_at_the_top_and_main_holds_only_a_models_inputs():
    fields = {
        "s": Tokens("ids", aligned={"extra": "ids"}),
        "labels": Value("y", "int64"),
        "weight": Value("y", "float32"),
    }
    batch = Spec(fields, main="s").collate(RECORDS, return_tensors="np")
    assert list(batch) == ["input_ids", "attention_mask", "extra", "labels", "weight"]
    assert list(batch.main) == ["input_ids", "attention_mask", "extra", "labels"]


def test_outputs_rename_and_select():
    spec = Spec({"s": Tokens("ids"), "y": Value("y", "int64")}, outputs={"q_ids": "s.input_ids", "all": "s"})
    batch = plain(spec.collate(RECORDS, return_tensors="np"))
    assert batch == {
        "q_ids": [[5, 6], [7, 0]],
        "all": {"input_ids": [[5, 6], [7, 0]], "attention_mask": [[1, 1], [1, 0]]},
    }


def test_kept_columns_come_back_as_they_were():
    spec = Spec({"s": Tokens("ids")}, keep=["name.first", "ids"])
    (batch,) = plait.Loader(plait.prepare(RECORDS, spec), batch_size=2, shuffle=False, return_tensors="np")
    assert batch.info.raw == {"name.first": ["Ada", None], "ids": [[5, 6], [7]]}
    assert pickle.loads(pickle.dumps(batch)).info.raw == batch.info.raw
    with pytest.raises(plait.RecordError, match="field 'idz': it is missing. The nearest column is 'ids'"):  # noqa: RUF043
        Spec({"s": Tokens("ids")}, keep="idz").collate(RECORDS, return_tensors="np")


def test_a_batch_is_a_pytree_of_plain_dicts_that_moves_with_its_info():
    torch = pytest.importorskip("torch")
    spec = Spec({"s": Tokens("ids", layout="packed"), "g": Group(Take("y"), {"v": Value("text", "int64")})}, main="s")
    batch = spec.collate(RECORDS)
    moved = batch.to("meta")
    assert (moved["g"]["v"].device.type, type(moved["g"]), moved["max_length_q"]) == ("meta", dict, 2)
    assert moved.info.records.tolist() == [0, 1]
    doubled = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor * 2, batch)
    assert (type(doubled), doubled["g"]["v"].tolist(), doubled.info) == (plait.Batch, [2, 0], batch.info)
    assert plain(type(batch)(dict(batch)).main) == plain(batch.main)


def every_field():
    left = copy.deepcopy(tokenizer(GPT2))
    left.padding_side = "left"
    slots = {
        "c": Slot(cut="middle", chunks=Chunks(tokenizer(BERT), size=6, ratio=(2, 3))),
        "a": Slot(choices=("no", "yes")),
    }
    members = {
        "t": Tokens("text", layout=Packed(mask="full"), aligned={"w": Value("text", "float32")}),
        "at": Positions("at", "t"),
    }
    fields = {
        "lm": Text("{c} {q}? {a}", left, max_length=9, slots=slots),
        "g": Group([Take({"text": "docs", "at": "places"}, 1, pick="random")], members),
    }
    return Spec(fields, main="lm", keep="q")


@pytest.mark.parametrize("inference", [False, True])
def test_a_saved_or_pickled_spec_gives_the_same_batches(tmp_path, inference):
    spec = every_field().for_inference() if inference else every_field()
    spec.save_pretrained(tmp_path)
    records = [{"c": "a b c " * n, "q": "So", "a": "no", "docs": [[1, 2], [3]], "places": [[1], [0]]} for n in (1, 9)]
    expected = spec.collate(records, epoch=1, return_tensors="np")
    assert expected["attention_mask"][:, 0].tolist() == [0, 1]
    for twin in (Spec.from_pretrained(tmp_path), pickle.loads(pickle.dumps(spec))):
        assert twin == spec
        assert plain(twin.collate(records, epoch=1, return_tensors="np")) == plain(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved | {"version": 99}, "Upgrade plait"),
        (lambda saved: saved | {"fields": {"os.system": {"command": "true"}}}, "is damaged"),
        (lambda saved: saved | {"adapter": {"Adapter": {"name": "eval"}}}, "adapter cannot be 'eval'"),
    ],
)
def test_a_newer_or_damaged_spec_is_refused(tmp_path, change, message):
    plait.recipes.text(tokenizer(BERT)).save_pretrained(tmp_path)
    path = tmp_path / "spec.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(plait.SpecError, match=message):
        Spec.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda tok: Text("{a}", tok, max_lenght=3), "The nearest is 'max_length'"),
        (lambda tok: plait.recipes.retrieval(tok, groupsize=3), "The nearest is 'group_size'"),
        (lambda tok: Text("{text}", tok, slots={"txet": Slot()}), "The nearest is 'text'"),
        (lambda tok: Text("{a", tok), "stray brace"),
        (lambda tok: Text("{#99999}", tok), "is no token"),
        (lambda tok: Text("{a}", tok, max_length=0), "at least 1"),
        (lambda tok: Text("{a}", tok, max_length=9, width=8), "does not fit"),
        (lambda tok: Text("{a}", 7), "A tokenizer is a hub name"),
        (lambda tok: Slot(cut="midle"), "The nearest is 'middle'"),
        (lambda tok: Value("y", "float"), "dtype cannot be 'float'"),
        (lambda tok: Spec({"a": "text"}), "must be a Text"),
        (lambda tok: Spec({"query": Tokens()}, main="qurey"), "The nearest is 'query'"),
        (lambda tok: Spec({"s": Tokens()}, outputs={"x": "s.input_id"}), "The nearest is 'input_ids'"),
        (lambda tok: Spec({"s": Tokens(), "input_ids": Value("y", "int8")}, main="s"), "two entries named 'input_ids'"),
        (lambda tok: Spec({"g": Group(Take("m"), {"key": Tokens()})}), "two entries named 'key'"),
        (lambda tok: Spec({"a": Text("{@b}", tok), "b": Text("{@a}", tok)}), "in a circle"),
        (lambda tok: Spec({"at": Positions("at", "s")}), "needs the stream 's'"),
        (lambda tok: plait.Chat("messages", tok), "no chat template"),
    ],
)
def test_a_spec_that_cannot_work_is_refused_when_it_is_declared(declare, message):
    with pytest.raises(plait.SpecError, match=message):
        declare(tokenizer(BERT))


def test_importing_plait_loads_neither_torch_nor_transformers():
    code = "import sys, plait; print(sorted({'torch', 'transformers', 'tokenizers', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_spec_does_not_change_with_what_it_was_made_from():
    def made(fields, takes, choices):
        answer = plait.Text("{text}: {label}", tokenizer(GPT2), slots={"label": plait.Slot(choices=choices)})
        return plait.Spec({"group": plait.Group(takes, fields), "answer": answer})

    def parts():
        return {"text": plait.Text("{text}", tokenizer(GPT2))}, [plait.Take("a")], ["no", "yes"]

    spec = made(*(given := parts()))
    for part in given:
        part.clear()
    assert spec == made(*parts())


def test_a_subclass_of_a_field_is_saved_as_that_field(tmp_path):
    class Query(plait.Text):
        def __init__(self, tok):
            super().__init__("query: {text}", tok, max_length=8)

    data = plait.prepare([{"text": "a"}], plait.Spec({"query": Query(tokenizer(GPT2))}), out=tmp_path)
    expected = plait.Spec({"query": plait.Text("query: {text}", tokenizer(GPT2), max_length=8)})
    assert plait.load(data.path).spec == expected


def test_a_function_is_no_adapter():
    with pytest.raises(plait.SpecError, match=r"plait\.adapters.*map=function"):
        plait.Spec({"x": plait.Value("x", "int64")}, adapter=lambda record: record)
