import bz2
import gzip
import json
import lzma
import random

import pytest
from reading_files import column, empty_folder, prepared, refusal, save, skipped  # noqa: F401
from support import sentence

import plait

TEXTS = ["owls hunt", "a line\u2028separator\x85stays", "2024-01-02", 'a café, "quoted" ] }']
RECORDS = [{"text": text, "tags": [1, "two"]} for text in TEXTS]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
PRETTY = [json.dumps(record, indent=2) for record in RECORDS]

AS_SAVED = {
    "plain.jsonl": "\n".join(LINES) + "\n",
    "no-last-line-end.jsonl": "\n".join(LINES),
    "windows.JSONL": "\ufeff" + "\r\n".join(LINES) + "\r\n",
    "old-mac.ndjson": "\r".join(LINES),
    "blank-lines.jsonl": "\n \n" + "\n\n\t\n".join(LINES) + "\n\n",
    "joined-with-their-marks.jsonl": "".join(f"\ufeff{line}\n" for line in LINES),
    "lines.json": "\n".join(LINES),
    "lines.txt": "\n".join(LINES),
    "lines-without-an-ending": "\n".join(LINES),
    "lines-with-commas.jsonl": ",\n".join(LINES),
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS) + "\n",
    "pretty-array.Json": "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "array-of-lines.json": "[" + ",\n".join(LINES) + "]",
    "pretty-objects.jsonl": "\n".join(PRETTY),
    "lines.jsonl.gz": gzip.compress("\n".join(LINES).encode()),
    "array.JSON.GZ": gzip.compress(json.dumps(RECORDS).encode()),
    "lines.jsonl.bz2": bz2.compress("\n".join(LINES).encode()),
    "lines.jsonl.xz": lzma.compress("\n".join(LINES).encode()),
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_json_is_read_however_it_was_saved(name):
    assert column(save(name, AS_SAVED[name])) == TEXTS


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_a_file_may_be_one_object(indent):
    record = {"before": [{"text": "no"}] * 30_000, "text": "yes"}
    assert column(save("0.json", json.dumps(record, indent=indent))) == ["yes"]


@pytest.mark.parametrize("seed", range(4))
def test_a_streamed_array_equals_the_array_parsed_whole_and_knows_its_lines(seed):
    rng = random.Random(seed)
    records = [
        {"text": sentence(rng), "odd": rng.choices([-1.5e-7, None, True, "\\😀\n", [[]]], k=rng.choice([0, 9, 300]))}
        for _ in range(600)
    ]
    records[rng.randrange(600)]["odd"] = "long " * 200_000
    bad = rng.randrange(1, 600)
    records[bad] = 123456789
    content = json.dumps(records, indent=1, ensure_ascii=seed % 2)
    line = content[: content.index("123456789")].count("\n") + 1
    path = save("big.json", content)

    assert skipped(path) == [(bad, f"big.json, line {line}", "not an object")]
    assert column(path, "odd", on_error="skip") == [record["odd"] for record in records if record != 123456789]


def test_an_array_on_one_line_names_the_item():
    assert "one.json, line 1, item 3" in refusal(save("one.json", '[{"text": "a"}, {"text": "b"}, {"txet": "c"}]'))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_bad_lines_are_counted_and_keep_their_numbers(name):
    content = b'{"text": "cut\n\n{"text": "a"}\r\n[1]\n{"text": "caf\xe9"}\n{"text": "b"} x\n{"text": "c"}'
    path = save(name, gzip.compress(content) if name.endswith("gz") else content)
    assert skipped(path, part_records=2) == [
        (0, f"{name}, line 1", "invalid JSON"),
        (2, f"{name}, line 4", "not an object"),
        (3, f"{name}, line 5", "wrong encoding"),
        (4, f"{name}, line 6", "invalid JSON"),
    ]
    assert column(path, on_error="skip") == ["a", "c"]


def test_lines_that_are_arrays_are_not_merged_into_records():
    assert "must be an object" in refusal(save("a.jsonl", '[{"text": "a"}]\n[{"text": "b"}]\n'))


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('[\n{"text": "a"},\n{"text": "b"}\n', 4),
        ('[\n{"text": "a"},\n', 3),
        ('[\n{"text": "a"}\n{"text": "b"}]', 3),
        ('[\n{"text": "a"},\n{\n"text": b}]', 4),
        ('[\n{"text": "a"}\n]\n[\n{"text": "b"}]', 4),
    ],
)
def test_a_broken_array_stops_even_a_run_that_skips(content, line):
    with pytest.raises(plait.RecordError, match=f"a.json, line {line}: this is not valid JSON"):
        prepared(save("a.json", content), on_error="skip")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "café"}'),
        ("a.json", '[{"text": "a"},\n{"text": "café"}]'),
        ("a.csv", "text\na\ncafé"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(name, content, encoding):
    path = save(name, content.encode(encoding))
    message = refusal(path)
    assert "encoding=" in message
    assert "encoding=" in message
    assert f"line {content.count(chr(10)) + 1 if encoding == 'cp1252' else 1}" in message
    assert column(plait.Source(path, encoding=encoding)) == ["a", "café"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("cut.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "cannot be read as gzip"),
        ("plain.jsonl.gz", b'{"text": "a"}\n', "cannot be read as gzip"),
        ("packed.jsonl", gzip.compress(b'{"text": "a"}\n', mtime=0), "Add .gz"),
        ("pointer.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("sheet.xlsx", b"PK\x03\x04", "Save it as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_what_it_seems_says_what_it_is(name, content, words):
    assert words in refusal(save(name, content))


@pytest.mark.parametrize("template", ["{}\n", "[{}]"])
def test_nesting_is_limited_to_a_hundred_levels(template):
    def nested(levels):
        inner = "[" * (levels - 1) + "]" * (levels - 1)
        return save("a.json", template.format(f'{{"text": "a", "x": {inner}}}'))

    assert column(nested(100)) == ["a"]
    assert "limit of 100 levels" in refusal(nested(101))
    assert "limit of 100 levels" in refusal(nested(1_000_000))


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("a.jsonl", '{"text": "a", "x": "', '"}\n'),
        ("a.json", '[{"text": "a", "x": "', '"}]'),
        ("a.csv", 'text,x\na,"', '"\n'),
    ],
)
def test_a_record_of_50_megabytes_loads_and_one_of_260_is_refused(name, start, end):
    def of_size(megabytes):
        filling = gzip.compress(b"x" * (1 << 20)) * megabytes
        return save(f"{name}.gz", gzip.compress(start.encode()) + filling + gzip.compress(end.encode()))

    assert column(of_size(50)) == ["a"]
    assert "limit of 256 MB" in refusal(of_size(260))
