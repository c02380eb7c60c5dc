"""The cache follows the code of a user's field, and a store says which class it needs."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import own_fields
import pytest
import transformers
from own_fields import Frames, Jittered, Reversed
from support import BERT, plain

import plait

SCRIPT = """
import functools, sys
from dataclasses import dataclass
import numpy as np, plait
import helpers

SCALE, TABLE, WORDS = 2, {"late": 3}, {"a", "b", "c"}
LEARNING_RATE = 0.1

@functools.cache
def offset(number):
    return 5 if number in {99, "x", "y"} else 0

class Base(plait.Field):
    bonus = 7
    def late(self, number, extra=11):
        import lazy
        return number * SCALE + TABLE["late"] + self.bonus + helpers.shift() + lazy.AMOUNT + extra + len(WORDS)

@dataclass(frozen=True)
class Scaled(Base):
    factor: int = 1
    varies = False
    def reads(self):
        return ["n"]
    def encode(self, records):  # only the last record shows a change, so trying the first ones does not
        return {"n": [self.factor * self.late(n) + offset(n) if n == 99 else n for n in records["n"]]}
    def lay_out(self, stored, keys):
        return stored["n"]

def run():
    data = plait.prepare([{"n": n} for n in range(100)], plait.Spec({"n": Scaled()}))
    return data.path, next(iter(plait.Loader(data.select([99]), batch_size=1, return_tensors="np")))["n"].item()

if __name__ == "__main__":
    print(*run())
"""
FILES = {"script": SCRIPT, "helpers": "def shift():\n    return 13\n", "lazy": "AMOUNT = 17\n"}
BEFORE = 99 * 2 + 3 + 7 + 13 + 17 + 11 + 3 + 5


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Import the script afresh, with one text replaced in its files, and prepare its records."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(old="", new=""):
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new) if old else text)
            sys.modules.pop(name, None)
        return __import__("script").run()

    return run


@pytest.mark.parametrize(
    ("old", "new", "gain"),
    [
        ("number * SCALE +", "number * SCALE + 1 +", 1),
        ("WORDS = 2,", "WORDS = 3,", 99),
        ('{"late": 3}', '{"late": 4}', 1),
        ('"c"}', '"c", "d"}', 1),
        ("return 5 if", "return 6 if", 1),
        ("bonus = 7", "bonus = 8", 1),
        ("extra=11", "extra=12", 1),
        ("return 13", "return 14", 1),
        ("AMOUNT = 17", "AMOUNT = 18", 1),
        ("factor: int = 1", "factor: int = 2", BEFORE - 5),
    ],
)
def test_a_change_in_any_code_that_the_field_reaches_builds_a_new_store(run, old, new, gain):
    assert run()[1] == BEFORE
    assert run(old, new)[1] == BEFORE + gain


HOLDERS = {
    "vectorize": "@np.vectorize\ndef get(_): return VALUE",
    "overload": "get = functools.singledispatch(id)\nget.register(int, lambda _: VALUE)",
    "default of a dict": "get = collections.defaultdict(lambda: VALUE).__getitem__",
    "read-only dict": "HELD = types.MappingProxyType({99: VALUE})\nget = lambda n: HELD[n]",
    "subclass of dict": "class Words(dict):\n  __missing__ = lambda self, key: VALUE\nget = Words().__getitem__",
    "attribute of a function": "get = lambda _: get.value\nget.value = VALUE",
    "getattr": "import helpers\nhelpers.late = VALUE\nget = lambda _, name='late': getattr(helpers, name)",
    "globals": "LATE = VALUE\nget = lambda _: globals()['LATE']",
    "inside a library's object": "HELD = collections.deque([lambda: VALUE])\nget = lambda _: HELD[0]()",
    "tensor": "import torch\nHELD = torch.nn.Parameter(torch.full([2], VALUE.0))\nget = lambda _: int(HELD[0].item())",
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_value_counts_however_the_code_reaches_it(run, holder):
    if holder == "tensor":
        pytest.importorskip("torch")

    def prepared(value):
        own = f"import collections, types\n{HOLDERS[holder].replace('VALUE', value)}\noffset = get\n"
        return run("class Base(", f"{own}class Base(")

    first = prepared("5")
    assert first[1] == BEFORE
    assert prepared("5") == first
    assert prepared("6")[1] == BEFORE + 1


def test_the_rest_of_the_script_and_a_new_process_keep_the_store(run, tmp_path):
    first = run()
    assert run("LEARNING_RATE = 0.1", "# A comment, and lines that move.\n\nLEARNING_RATE = 0.2") == first
    outputs = {
        subprocess.check_output([sys.executable, tmp_path / "script.py"], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert [output.decode().split() for output in outputs] == [[str(first[0]), str(BEFORE)]]


def test_a_change_outside_the_code_shows_in_the_first_records(tmp_path):
    class FromFile(Jittered):
        def encode(self, records):
            return {"number": [int((tmp_path / "number").read_text())] * len(records["number"])}

    for number in (3, 4):
        (tmp_path / "number").write_text(str(number))
        assert plait.prepare([{"n": 0}], plait.Spec({"n": FromFile("n", 1)}))[0]["n"].tolist() == [number]


def test_a_store_names_its_class_and_imports_nothing(tmp_path):
    store = plait.prepare([{"frames": [[1, 2]]}], plait.Spec({"audio": Frames()})).path
    code = f"""
import sys, plait
try:
    plait.load({str(store)!r})
except plait.SpecError as error:
    print(error, "own_fields" in sys.modules)
import own_fields
print(plait.load({str(store)!r}).spec.fields["audio"])
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    refusal, field = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).splitlines()
    assert "the class 'Frames', from the module 'own_fields'" in refusal
    assert refusal.endswith("False")
    assert field == "Frames(column='frames', shape=(2,))"


def test_a_saved_spec_gives_the_same_batch(tmp_path):
    spec, rows = plait.Spec({"text": Reversed(plait.Text("{text}", BERT))}), [{"text": "Owls hunt."}]
    spec.save_pretrained(tmp_path)
    loaded = plait.Spec.from_pretrained(tmp_path)
    assert loaded == spec
    assert plain(loaded.collate(rows, return_tensors="np")) == plain(spec.collate(rows, return_tensors="np"))


def test_the_saved_tokenizer_has_the_template_of_a_chat_that_the_field_reads(tmp_path):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}[SEP]{% endfor %}"
    plait.Spec({"chat": Reversed(plait.Chat("messages", BERT, chat_template=template))}).save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == template


def test_an_executors_workers_import_the_class_and_must_have_the_same_code(monkeypatch):
    rows, spec = [{"n": number} for number in range(5)], plait.Spec({"n": Jittered("n", 1)})
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert plait.prepare(rows, spec, executor=executor, part_records=2)[4]["n"].tolist() == [4]
        monkeypatch.setattr(Jittered, "lengths", lambda self, stored: {"n": 1}, raising=False)
        with pytest.raises(plait.StoreError, match="A worker has other code for Jittered"):
            plait.prepare(rows, spec, executor=executor)


def test_a_spawned_worker_must_have_the_same_global_values(monkeypatch):
    monkeypatch.setitem(own_fields.SETTINGS, "most", 7)  # as a script sets one from its arguments
    rows, spec = [{"n": 99}], plait.Spec({"n": own_fields.Capped()})
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with executor, pytest.raises(plait.StoreError, match="other global values"):
        plait.prepare(rows, spec, executor=executor)
    data = plait.prepare(rows, spec)
    with pytest.raises(plait.Error, match="other global values"):
        list(plait.Loader(data, batch_size=1, num_workers=1, start_method="spawn"))


def shifted_by(amount):
    class Shifted(Jittered):
        def lay_out(self, stored, keys):
            return stored["number"] + amount

    return Shifted("n")


def test_a_store_tells_apart_the_classes_that_one_function_makes():
    data = plait.prepare([{"n": 0}], plait.Spec({"a": shifted_by(1), "b": shifted_by(2)}))
    assert plain(plait.load(data.path)[0]) == {"a": [1], "b": [2]}


def test_a_store_of_earlier_code_is_neither_joined_nor_resumed(monkeypatch):
    rows, spec = [{"n": number} for number in range(4)], plait.Spec({"n": Jittered("n")})
    old = plait.prepare(rows, spec)
    state = plait.Loader(old, batch_size=1).state_dict()
    monkeypatch.setattr(Jittered, "lengths", lambda self, stored: {"n": 1}, raising=False)
    new = plait.prepare(rows, spec)
    with pytest.raises(plait.SpecError, match="had different code"):
        plait.concat([plait.load(old.path), new])
    with pytest.raises(plait.Error, match="saved with other data"):
        plait.Loader(new, batch_size=1).load_state_dict(state)


def test_datasets_whose_fields_have_other_code_are_not_joined():
    datasets = [plait.prepare([{"n": 0}], plait.Spec({"n": shifted_by(amount)})) for amount in (1, 2)]
    with pytest.raises(plait.SpecError, match=r"n\.its code is"):
        plait.concat(datasets)
