"""Size and nesting in every source, memory that follows what is decoded, and trouble with temporary files."""

import json
import os
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import BERT, GPT2, SMOL, peak_megabytes, tokenizer

import plait
from plait import recipes

LIMIT = 5 << 20


@pytest.fixture
def low_limit(monkeypatch):
    """The true one is tested on JSON and CSV, and takes seconds each time."""
    import plait._input.reading.formats.parquet  # noqa: F401

    for name, module in sys.modules.items():
        if name.startswith("plait.") and hasattr(module, "MAX_RECORD_BYTES"):
            monkeypatch.setattr(module, "MAX_RECORD_BYTES", LIMIT)


def as_source(form, text, folder):
    if form == "list":
        return [{"text": text}]
    path = folder / f"{len(text)}.{form}"
    if form == "parquet":
        pq.write_table(pa.table({"text": ["a", text]}), path)
    else:
        record = json.dumps({"text": text}, ensure_ascii=form.startswith("escaped"))
        contents = {".jsonl": record, ".json": f"[\n{record}\n]", ".csv": f"text\n{text}\n"}
        path.write_text(contents[path.suffix], "utf-8")
    return path


@pytest.mark.parametrize("form", ["list", "jsonl", "escaped.jsonl", "json", "escaped.json", "csv", "parquet"])
@pytest.mark.parametrize("word", ["совы ", "猫头鹰。", "a🦉🦉 a "])
def test_a_records_size_is_that_of_its_text_as_utf_8(form, word, low_limit, tmp_path):
    spec, fitting = recipes.text(tokenizer(GPT2), max_length=8), LIMIT // len(word.encode())
    assert plait.prepare(as_source(form, word * (fitting - 20), tmp_path), spec).summary.cut == 1
    with pytest.raises(plait.RecordError, match="over the limit of 5 MB"):
        plait.prepare(as_source(form, word * (fitting + 20), tmp_path), spec)


@pytest.mark.parametrize("depth", [101, 600, 100_000])
@pytest.mark.parametrize("where", ["messages", "tools", "history", "arguments"])
def test_json_within_a_cell_has_the_same_limit_on_nesting(where, depth):
    deep, chat = "[" * depth + "]" * depth, [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": f'{{"x": {deep}}}'}]}
    record = {
        "messages": {"messages": f'[{{"role": "user", "content": "a", "x": {deep}}}, {json.dumps(chat[1])}]'},
        "tools": {"messages": chat, "tools": deep},
        "history": {"instruction": "a", "output": "b", "history": deep},
        "arguments": {"messages": [chat[0], call]},
    }[where]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_calls }}{{ eos_token }}{% endfor %}"
    with pytest.raises(plait.RecordError, match="over the limit of 100 levels"):
        plait.prepare([record], recipes.chat(tokenizer(SMOL), chat_template=template))


@pytest.mark.parametrize("shape", ["plain", "categories", "nested", "deltas", "after many short rows"])
def test_parquet_that_repeats_long_texts_is_decoded_a_few_rows_at_a_time(shape, tmp_path):
    texts = ["owls hunt " * 20_000] + [f"a{n}" for n in range(5000)] * (shape == "after many short rows")
    numbers = [*range(1, len(texts)), *[0] * 1500]
    column, options = pa.DictionaryArray.from_arrays(numbers, texts), {"store_schema": shape == "categories"}
    if shape == "nested":
        column = pa.ListArray.from_arrays(range(len(column) + 1), pa.StructArray.from_arrays([column], ["body"]))
    if shape == "deltas":
        column, options = column.dictionary_decode(), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", **options)
    template = "{text.0.body}" if shape == "nested" else "{text}"
    spec = plait.Spec({"x": plait.Text(template, tokenizer(BERT), max_length=8)})
    assert peak_megabytes(tmp_path / "a.parquet", spec) < (700 if shape == "deltas" else 550)  # the text is 300 MB


def test_only_a_parts_first_skipped_record_is_searched_for_a_near_miss():
    spec = recipes.constrained(tokenizer(GPT2), prompt="{text}:", answers=["good", "bad"])
    with pytest.warns(UserWarning, match="Skipped 2 of 3"):
        data = plait.prepare([{"text": "a", "label": label} for label in ("good", "god", "bd")], spec, on_error="skip")
    cures = [record.message.rpartition(". ")[2] for record in data.summary.skipped_records()]
    assert cures[0] == "The nearest is 'good'."
    assert cures[1] == "Choose from ['0', '1', 'good', 'bad']."


def test_a_control_character_in_a_message_is_spelt_out(tmp_path):
    path = tmp_path / "a\x1b[2J\n.jsonl"
    with pytest.raises(plait.Error) as missing:
        plait.load(path)
    path.write_text('{"text": []}')
    with pytest.raises(plait.RecordError) as wrong:
        plait.prepare(path, recipes.text(tokenizer(GPT2)))
    assert "a\\x1b[2J" in str(missing.value)
    assert "a\\x1b[2J\\n.jsonl" in str(wrong.value)


def child(tmp_path, code):
    recipes.text(tokenizer(GPT2)).save_pretrained(tmp_path / "spec")
    (tmp_path / "tmp").mkdir()
    opening = "import os, resource, signal, plait\nspec = plait.Spec.from_pretrained('spec')\n"
    env = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    return subprocess.run([sys.executable, "-c", opening + code], cwd=tmp_path, env=env, capture_output=True, text=True)


def test_a_full_temporary_folder_is_named(tmp_path):
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
plait.prepare([{"text": "owls " * 9000}], spec)
"""
    assert "StoreError: Cannot write in the temporary folder" in child(tmp_path, code).stderr.splitlines()[-1]


@pytest.mark.parametrize(("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: exit(7)", 7)])
def test_temporary_files_go_on_sigterm_and_a_programs_own_handler_stays(handler, status, tmp_path):
    code = f"""
def records():
    yield {{"text": "a"}}
    print(len(os.listdir(os.environ["TMPDIR"])), flush=True)
    signal.raise_signal(signal.SIGTERM)
signal.signal(signal.SIGTERM, handler := {handler})
plait.prepare([{{"text": "a"}}], spec)
assert signal.getsignal(signal.SIGTERM) == handler
plait.prepare(records(), spec)
"""
    done = child(tmp_path, code)
    assert (done.returncode, done.stdout, list((tmp_path / "tmp").iterdir())) == (status, "1\n", [])
