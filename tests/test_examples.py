import re
import runpy
import sys
from importlib.resources import files
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from support import tokenizer
from tiny_models import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = {
    "simlm": {"--model": "bert"},
    "extensible_tokenization": {"--model": "gpt2", "--encoder": "bert"},
    "brio": {"--model": "t5"},
    "ofa": {"--model": "t5"},
    "coencoder": {"--model": "gpt2", "--encoder": "bert"},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    small = tokenizer(str(files("plait") / "_sample" / "tokenizer"))
    for kind in ("bert", "gpt2", "t5"):
        tiny(kind, len(small)).save_pretrained(folder / kind)
        small.save_pretrained(folder / kind)
    return folder


@pytest.mark.parametrize("example", MODELS)
def test_an_examples_loss_falls_and_it_predicts(example, models, monkeypatch, capsys):
    flags = [str(word) for flag, kind in MODELS[example].items() for word in (flag, models / kind)]
    monkeypatch.setattr(sys, "argv", [example, *flags, "--steps", "40", "--learning-rate", "0.01"])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)$", printed, re.MULTILINE)]
    assert losses[-1] < losses[0]
    assert re.findall(r"^(before|after|prediction):", printed, re.MULTILINE) == ["before", "after", "prediction"]
