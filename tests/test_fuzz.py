"""Damaged input either works or raises plait's own error. FUZZ_ROUNDS=20000 makes a long run of it."""

import copy
import gzip
import io
import json
import os
import random
import shutil
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import plait
from plait import recipes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 40))
SAMPLE = Path(str(files("plait") / "_sample"))
ODD_VALUES = [None, True, 0, -1, 2**70, 1.5, float("nan"), "", " ", "x", "\ud83d", "\x1b", "[]"]
ODD_VALUES += [[], [[]], [None], ["x", 1], {}, {"a": {}}]
ODD_BYTES = [*(bytes([byte]) for byte in b'\0\xff\xc3"\\\n\r\t,[]{}:0-e '), b"\xef\xbb\xbf", b"\\ud83d", b"null"]


def sample(name):
    return [json.loads(line) for line in (SAMPLE / f"{name}.jsonl").read_text("utf-8").splitlines()[:3]]


RECORDS = {
    "text": [{"text": "a b", "label": 1}],
    "retrieval": sample("retrieval"),
    "reranking": sample("retrieval"),
    "ranking": sample("ranking"),
    "chat": sample("chat"),
    "preference": [{"prompt": "a", "chosen": [{"role": "assistant", "content": "b"}], "rejected": "c"}],
    "compression": sample("context"),
    "constrained": sample("sentiment"),
    "multiple_choice": [{"prompt": "a", "choices": {"text": ["b", "c"], "label": ["A", "B"]}, "answerKey": "B"}],
    "tagging": [{"tokens": ["a", "b"], "tags": ["O", "B-X"]}],
    "extraction": [{"question": "a", "context": "a b c", "answers": {"text": ["b"], "answer_start": [2]}}],
}


@pytest.fixture(scope="module")
def tok():
    return recipes.text(SAMPLE / "tokenizer").fields["text"].tokenizer


def job(name, tok):
    """A spec, and records that it takes."""
    options = {"constrained": {"task": "sst2"}, "compression": {"context_tokenizer": tok}}.get(name, {})
    return getattr(recipes, name)(tok, **options), RECORDS[name]


def damaged_bytes(rng, data):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data = (
            data[:at]
            + rng.choice([*ODD_BYTES, b"", data[at // 2 : at]])
            + data[at + rng.choice([0, 1, 1, 1, 9, 999]) :]
        )
    return data


def damaged_value(rng, value):
    """One part of it is gone, or is something else."""
    value, places = [copy.deepcopy(value)], []
    containers = [value]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            places.append((container, key))
            containers += [container[key]] * isinstance(container[key], dict | list)
    container, key = rng.choice(places)
    if container is not value and rng.random() < 0.3:
        del container[key]
    else:
        container[key] = rng.choice(ODD_VALUES)
    return value[0]


def use(data):
    list(plait.Loader(data, batch_size=4, return_tensors="np"))
    str(data.summary), list(data.summary.skipped_records())


def outcomes(attempt):
    """Any error but plait's own fails the test, and so does a run in which nothing was refused."""
    refused = 0
    for seed in range(ROUNDS):
        try:
            attempt(random.Random(seed))
        except plait.Error as error:
            refused += str(error).replace("\n", "").isprintable() or pytest.fail(repr(str(error)))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return refused


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "tsv", "jsonl.gz", "parquet", "conll", "txt"])
def test_damaged_files(suffix, tok, tmp_path):
    records = [{"text": f'owls "hunt", é {n}', "label": n} for n in range(4)]
    lines, table = "".join(json.dumps(record) + "\n" for record in records).encode(), io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), table)
    content = {
        "jsonl": lines,
        "json": json.dumps(records, indent=1).encode(),
        "csv": b'text,label\n"a, ""b""\nc",1\nd,0\n',
        "tsv": b"text\tlabel\na b\t1\nd\t0\n",
        "jsonl.gz": gzip.compress(lines, mtime=0),
        "parquet": table.getvalue(),
        "conll": b"Ann\tB-PER\nran\tO\n\nOslo\tB-LOC\n",
        "txt": "owls hunt é\n\nrivers freeze\n".encode(),
    }[suffix]
    spec = {"conll": recipes.tagging, "txt": recipes.pretraining}.get(suffix, recipes.text)(tok, max_length=16)

    def attempt(rng):
        (path := tmp_path / f"a.{suffix}").write_bytes(damaged_bytes(rng, content))
        use(plait.prepare(path, spec, on_error=rng.choice(["raise", "skip"]), out=tmp_path / "store"))

    assert outcomes(attempt)


@pytest.mark.parametrize("recipe", RECORDS)
def test_damaged_records(recipe, tok, tmp_path):
    spec, records = job(recipe, tok)
    use(data := plait.prepare(records, spec))

    def attempt(rng):
        damaged = [damaged_value(rng, rng.choice(records))]
        with suppress(plait.Error):
            data.spec.for_inference().collate(damaged, return_tensors="np")
        use(plait.prepare(damaged, spec, out=tmp_path / "store"))

    assert outcomes(attempt)


def test_odd_templates(tok):
    parts = [*"{}{}@#[]:.- 0\0é", "{a}", "{b.0}", "{#3}", "{#", "{@y", "[:-1]}", "{{", "99999999999999999999", "\ud83d"]

    def attempt(rng):
        template = "".join(rng.choices(parts, k=rng.randint(0, 5)))
        spec = plait.Spec({"x": plait.Text(template, tok, max_length=9), "y": plait.Text("{a}", tok)})
        spec.collate([{"a": "owls", "b": ["hunt"]}], return_tensors="np")

    assert outcomes(attempt)


def test_odd_chat_templates(tok):
    template = b"{% for m in messages %}<{{ m.role }}>{{ m['content'][0:] }}{{ 8 // 2 }}{{ eos_token }}{% endfor %}"

    def attempt(rng):
        damaged = damaged_bytes(rng, template).decode(errors="replace")
        recipes.chat(tok, chat_template=damaged).collate(sample("chat"), return_tensors="np")

    assert outcomes(attempt)
    with pytest.raises(plait.Error, match="by zero"):
        recipes.chat(tok, chat_template="{{ 1 // 0 }}").collate(sample("chat"))


@pytest.mark.parametrize("recipe", RECORDS)
def test_a_damaged_saved_spec(recipe, tok, tmp_path):
    spec, records = job(recipe, tok)
    spec = plait.prepare(records, spec).spec
    spec.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "spec.json").read_text("utf-8"))

    def collate():
        plait.Spec.from_pretrained(tmp_path).collate(records, epoch=0, return_tensors="np")

    collate()

    def attempt(rng):
        (tmp_path / "spec.json").write_text(json.dumps(damaged_value(rng, saved)))
        collate()

    assert outcomes(attempt)
    spec.save_pretrained(tmp_path)
    shutil.rmtree(tmp_path / "tokenizers")
    with pytest.raises(plait.SpecError, match="Save the spec again"):
        collate()


def test_a_damaged_store(tok, tmp_path):
    spec, records = job("retrieval", tok)
    plait.prepare(records, spec, out=tmp_path)
    manifest = tmp_path / "manifest.json"
    paths = sorted(path for path in tmp_path.glob("data-*/**/*") if path.is_file() and not path.name.startswith("."))

    def attempt(rng):
        path = rng.choice([manifest, rng.choice(paths)])
        content, how = path.read_bytes(), rng.choice(["gone", "bytes", "value"])
        path.unlink()
        if how == "value" and path.suffix == ".json" and path.parent.name != "tokenizers":
            path.write_text(json.dumps(damaged_value(rng, json.loads(content))))
        elif how != "gone":
            path.write_bytes(damaged_bytes(rng, content))
        try:
            use(plait.load(tmp_path, verify=True))
        finally:
            path.write_bytes(content)

    assert outcomes(attempt)


def test_a_damaged_loader_state(tok):
    spec, records = job("retrieval", tok)
    data = plait.prepare(records, spec)
    loaders = [
        plait.Loader(each, batch_size=1, return_tensors="np") for each in (data, plait.mix({"a": data, "b": data}))
    ]
    states = [(next(iter(loader)), loader.state_dict())[1] for loader in loaders]

    def attempt(rng):
        which = rng.randrange(2)
        loaders[which].load_state_dict(damaged_value(rng, states[which]))
        list(loaders[which])

    assert outcomes(attempt)
