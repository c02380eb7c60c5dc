"""`pretraining` builds its windows column by column, and stores what the way through each row's offsets stores."""

import dataclasses
import json
import random

import numpy as np
import pytest
from support import BERT, GPT2, ROBERTA, SMOL, T5, WORDS, XLMR, tokenizer

import plait

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

ODD = [
    "\n",
    "\n\n",
    "  ",
    "\t",
    "é",
    "e\u0301",
    "猫",
    "🦉",
    "\u200b",
    "\u00a0",
    "\x00",
    "ﬁ",
    "12345",
    "'s",
    "\ufdd0",
    "\ud800",
]


def documents(rng, controls):
    def text():
        parts = rng.choices(WORDS, k=rng.choice([0, 1, 2, 5, rng.randrange(60)]))
        for _ in range(rng.choice([0, 0, 1, 3])):
            parts.insert(rng.randint(0, len(parts)), rng.choice([*ODD, *controls]))
        return rng.choice([" ", " ", ""]).join(parts)

    texts = [text() for _ in range(120)]
    return [{"text": each} for each in [*texts, *rng.choices(texts, k=10), None, 7, ["a list"]]]


def changed(spec, **options):
    return plait.Spec({"text": dataclasses.replace(spec.fields["text"], **options)}, adapter=spec.adapter)


def stored(records, spec, out):
    data = plait.prepare(records, spec, out=out, on_error="skip")
    skipped = [(each.number, each.reason) for each in data.summary.skipped_records()]
    [snapshot] = out.glob("data-*")
    files = json.loads((out / "manifest.json").read_text())["columns"]
    return {name: np.load(snapshot / file) for name, file in files.items()}, skipped, data.summary.notes


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", [GPT2, SMOL, BERT, ROBERTA, T5, XLMR])
def test_the_store_is_the_same(name, seed, tmp_path):
    rng, tok = random.Random(f"{name}{seed}"), tokenizer(name)
    options = {
        "max_length": rng.randint(8, 24),
        "overlap": rng.choice([0, 0, 1, 4]),
        "add_eos": rng.random() < 0.7,
        "escape": rng.choice([True, False, "always"]),
    }
    # With offsets, an unescaped text's own start or end token does not take the place of the added one.
    controls = set(tok.all_special_tokens)
    if not options["escape"]:
        controls -= {tok.bos_token, tok.eos_token, tok.cls_token, tok.sep_token}
    records, spec = documents(rng, sorted(controls)), plait.recipes.pretraining(tok, **options)
    spec = changed(spec, shift=rng.random() < 0.3, special_tokens=rng.random() < 0.8 or name == BERT)
    arrays, *summary = stored(records, spec, tmp_path / "columns")
    # Offsets need each row's own tokens, and change no other array.
    expected, *expected_summary = stored(records, changed(spec, offsets=True), tmp_path / "rows")
    assert summary == expected_summary
    assert any("kinds" in file for file in arrays)
    for file, values in arrays.items():
        assert values.dtype == expected[file].dtype, file
        np.testing.assert_array_equal(values, expected[file], file)
