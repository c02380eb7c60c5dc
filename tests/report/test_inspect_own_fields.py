"""`inspect` on a spec with a user's own fields."""

import json
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from own_fields import Frames, Jittered, Reversed
from support import BERT, GPT2, sentence, tokenizer

import plait
from plait import Group, Slot, Spec, Take, Text, Tokens


@dataclass(frozen=True)
class Unusual(plait.Field):
    """Pads on the left, ends each row with an id beyond the vocabulary, and learns only a row's last real token."""

    text: plait.Text
    varies = False

    def reads(self):
        return {"ids": self.text}

    def lengths(self, stored):
        return {"input_ids": stored["ids"].lengths + 1}

    def lay_out(self, stored, keys):
        backwards = plait.Ragged.of([10**6, *row[::-1]] for row in stored["ids"])
        ids = backwards.pad(0)[:, ::-1]
        labels = np.full_like(ids, -100)
        labels[:, -2] = ids[:, -2]
        return {"input_ids": ids, "attention_mask": backwards.mask()[:, ::-1], "labels": labels, "more": {"scale": 0.5}}


def report(*arguments, **options):
    return json.loads(json.dumps(plait.inspect(*arguments, **options).to_dict(), allow_nan=False))


def texts(count):
    rng = random.Random(0)
    return [{"text": sentence(rng, 1, 40), "n": number} for number in range(count)]


def reversed_text(**options):
    return Reversed(Text("{text}", GPT2, **options))


def spelt(line):
    return [(run["kind"], "".join(run["tokens"]) or run["count"]) for run in line["runs"]]


def test_the_batch_shown_is_the_loaders_first():
    field = reversed_text(max_length=16, slots={"text": Slot(cut="window")})
    data = plait.prepare(texts(30), Spec({"lm": field, "noise": Jittered("n")}, main="lm"))
    batch = next(iter(plait.Loader(data, batch_size=5, return_tensors="np")))
    shown = report(data, batch_size=5)["batch"]
    assert {each["name"].removeprefix("lm."): (each["shape"], each["values"]) for each in shown["entries"]} == {
        key: (list(array.shape), array.ravel()[:8].tolist()) for key, array in batch.items()
    }
    assert [stream["name"] for stream in shown["streams"]] == ["lm.input_ids", "lm.labels"]
    for stream, key in zip(shown["streams"], ("input_ids", "labels"), strict=True):
        assert stream["padding"] == pytest.approx(1 - batch["attention_mask"].mean())
        for line, row, length in zip(stream["lines"], batch[key], batch["widths"], strict=True):
            assert spelt(line)[0][1] == tokenizer(GPT2).decode(row[:length], clean_up_tokenization_spaces=False)


def test_lengths_and_padding_are_those_of_a_loader_and_packing_is_not_offered():
    data = plait.prepare(texts(100), Spec({"lm": reversed_text()}))
    found = report(data, batch_size=8)
    cells = Counter()
    for batch in plait.Loader(data, batch_size=8, return_tensors="np"):
        cells.update(batch["attention_mask"].ravel().tolist())
    [stream], [work] = found["streams"], found["work"]
    assert (stream["name"], stream["lengths"]["most"]) == ("lm.input_ids", data.lengths("lm.input_ids").max())
    assert (work["cells"], work["tokens"]) == (cells.total(), cells[1])
    ways = {way["way"]: way["padding"] for way in found["batching"]}
    assert list(ways) == ["shuffled", "grouped by length", "token budget", "in buckets"]
    assert ways["shuffled"] == pytest.approx(cells[0] / cells.total())


def test_a_field_without_ids_and_a_mask_is_not_told_to_compact():
    records = [{"frames": [float("nan"), 1.5] * (1 + number % 20)} for number in range(40)]
    found = report(records, Spec({"audio": Frames()}))
    assert found["records"][0]["entries"][0] == {
        "name": "audio.values",
        "dtype": "float32",
        "shape": [1, 1, 2],
        "values": ["nan", 1.5],
    }
    assert [way["way"] for way in found["batching"]] == ["shuffled", "grouped by length", "token budget"]
    assert found["work_advice"] == []
    assert found["duplicates"][0]["found"]["count"] == 20


def test_in_a_group_each_member_is_shown_and_only_built_in_streams_are_packed():
    group = Group([Take("good"), Take("bad")], {"lm": reversed_text()})
    spec = Spec({"q": Text("{q}", GPT2), "g": group}, outputs={"ids": "q.input_ids"})
    found = report([{"q": "why", "good": ["owls hunt"], "bad": ["at night"]}], spec)
    lines = [line for line in found["records"][0]["lines"] if line["stream"] == "g.lm.input_ids"]
    assert [(line["member"], spelt(line)) for line in lines] == [
        ("good[0]", [("content", "owls hunt")]),
        ("bad[0]", [("content", "at night")]),
    ]
    assert found["batching"][-1]["setting"].endswith('layout="packed" for q')


def test_left_padding_ignored_labels_and_ids_beyond_the_vocabulary():
    found = plait.inspect([{"text": "one"}, {"text": "one two"}], Spec({"lm": Unusual(Text("{text}", GPT2))}))
    inputs, labels = (
        next(spelt(line) for line in stream["lines"] if line["record"] == 0)
        for stream in found.to_dict()["batch"]["streams"]
    )
    assert inputs == [("padding", 1), ("content", "one"), ("template", "<1000000>")]
    assert labels == [("ignored", 1), ("supervised", "one"), ("padding", 1)]
    for shown in (found.to_text(), found.to_html()):
        assert all(words in shown for words in ("1 ignored label", "lm.more.scale", "int64 [2, 3]"))


CASES = {
    "no lengths": lambda: (texts(3), Spec({"noise": Jittered("n")})),
    "no tokenizer": lambda: ([{"ids": [5, 6]}], Spec({"lm": Reversed(Tokens("ids"))})),
    "no tokens": lambda: ([{"frames": []}], Spec({"audio": Frames()})),
    "no members": lambda: ([{"a": []}], Spec({"g": Group(Take("a"), {"lm": reversed_text()})})),
    "inference": lambda: (texts(3), Spec({"lm": Reversed(Text("{text}", BERT))}).for_inference()),
}


@pytest.mark.parametrize("case", CASES)
def test_unusual_fields_show_in_every_form(case):
    data = plait.prepare(*CASES[case]())
    assert not report(data)["skipped"]
    assert f"{len(data)} kept whole" in str(plait.inspect(data))
    assert f"<b>{len(data)}</b>kept whole" in plait.inspect(data).to_html()


def test_a_mix_shows_its_datasets_own_fields():
    data = plait.prepare(texts(4), Spec({"lm": reversed_text()}))
    assert "lm.input_ids" in str(plait.inspect(plait.mix({"a": data, "b": data.select([0, 1])})))
