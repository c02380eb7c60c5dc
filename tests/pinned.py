"""What users rely on, in a form that can be compared with the files in `fixtures/`.

After an addition to the public surface, `python tests/pinned.py` writes the pinned API again, and adds the batches of
new recipes. It changes no batch that is already pinned.
"""

import importlib
import inspect
import json
import re
from importlib.resources import files
from pathlib import Path

from support import BERT, plain

import plait

FIXTURES = Path(__file__).parent / "fixtures"
TOKENIZER = str(files("plait") / "_sample" / "tokenizer")
MODULES = [
    "plait",
    "plait.adapters",
    "plait.recipes",
    "plait.ops",
    "plait.integrations",
    "plait.integrations.sentence_transformers",
    *(f"plait.compat.{system}" for system in ("brio", "coencoder", "extensible", "ofa", "simlm")),
]

OWLS = "Owls hunt at night."
CHAT = [{"from": "human", "value": "when do owls hunt"}, {"from": "gpt", "value": "at night"}]
ASKED = [{"context": OWLS * 2, "question": "when", "answer": "at night"}, {"context": OWLS, "conversations": CHAT}]
CANDIDATES = [{"text": "Owls", "score": 0.25}, {"text": "Owls hunt", "score": 0.5}]
RECIPES = {
    "retrieval": (
        {},
        [
            {"query": "when", "pos": [OWLS, "night"], "neg": list("abcdefghij"), "neg_scores": list(range(10))},
            {"query": "why", "positive_passages": [{"title": "Owl", "text": OWLS}], "negative_passages": []},
        ],
    ),
    "ranking": ({}, [{"article": OWLS, "reference": "night", "candidates": CANDIDATES}]),
    "compression": ({}, ASKED),
    "constrained": ({"task": "sst2"}, [{"sentence": "A delight", "label": 1}, {"sentence": "Dull", "label": 0}]),
    "context": ({"context_tokenizer": TOKENIZER}, [*ASKED, {"messages": CHAT}]),
    "chat": ({}, [{"conversations": CHAT}, {"prompt": "when", "completion": " at night"}]),
    "preference": ({}, [{"prompt": CHAT[:1], "chosen": "at night", "rejected": "no"}]),
    "seq2seq": ({}, [{"source": OWLS, "target": "night"}, {"source": "Owls", "target": OWLS}]),
    "text": ({}, [{"text": OWLS}, {"text": "Owls"}]),
    "reranking": ({"group_size": 3}, [{"query": "when", "pos": [{"title": "Owl", "text": OWLS}], "neg": list("abcd")}]),
    "multiple_choice": ({}, [{"prompt": "Owls hunt", "choices": ["at noon", "at night"], "label": 1}]),
    "pretraining": ({"max_length": 8, "overlap": 1}, [{"text": OWLS * 2}, {"text": "Owls"}]),
    "masked_lm": ({"tok": BERT, "rate": 0.5, "max_length": 12}, [{"text": OWLS * 4}]),
    "tagging": (
        {"classes": ["O", "B"], "max_length": 6, "overlap": 2},
        [{"tokens": OWLS.split(), "tags": list("BOOB")}],
    ),
    "extraction": (
        {"max_length": 12, "overlap": 3},
        [{"question": "when", "context": OWLS * 2, "answers": [[13, 18]]}],
    ),
    "rollouts": (
        {"values": ["advantage", "logprobs"]},
        [
            {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 1, 0, 1], "advantage": 0.5, "logprobs": [-1, -2]},
            {"prompt_ids": [5, 6], "completion_ids": [9], "advantage": -0.5, "logprobs": [-3]},
        ],
    ),
}


def arguments_of(name):
    return RECIPES[name][0] if name == "rollouts" else {"tok": TOKENIZER, **RECIPES[name][0]}


def recipe(name, **options):
    return getattr(plait.recipes, name)(**arguments_of(name) | options)


def golden_batch(name):
    name, inference, _ = name.partition(" for inference")
    spec, records = recipe(name), RECIPES[name][1]
    return plain((spec.for_inference() if inference else spec).collate(records, epoch=1, return_tensors="np"))


def golden_names():
    return [name + mode for name in RECIPES for mode in ("", " for inference")]


def public_api():
    lines = []
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            lines += _described(f"{module.__name__}.{name}", getattr(module, name))
    batch = plait.Spec({"ids": plait.Tokens()}).collate([], return_tensors="np")
    lines += [f"plait.Batch.info.{name}" for name in dir(batch.info) if not name.startswith("_")]
    return lines + _flags()


def _described(path, value):
    if inspect.ismodule(value) or not callable(value):
        return [path]
    if not inspect.isclass(value):
        return [path + _signature(value)]
    own = [base for base in value.__mro__ if base.__module__.startswith("plait")]
    own = [base for base in own if base is value or base is not plait.Field]  # its methods are for users to write
    takes_arguments = any("__init__" in vars(base) for base in own) and value not in _MADE_BY_PLAIT
    parameters = inspect.signature(value).parameters if takes_arguments else {}
    members = {name for base in own for name in [*vars(base), *vars(base).get("__annotations__", ())]}
    lines = [path + _signature(value) if takes_arguments else path]
    for name in sorted(name for name in members - set(parameters) if not name.startswith("_")):
        lines += _described(f"{path}.{name}", getattr(value, name, None))
    return lines


_MADE_BY_PLAIT = (plait.Dataset, plait.Summary, plait.Report, plait.PackingCheck)


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return re.sub(r"<[^<>]*>", "...", str(inspect.Signature(bare)))


def _flags():
    import typer

    from plait._cli import app

    def walk(path, command):
        flags = [flag for parameter in command.params for flag in [*parameter.opts, *parameter.secondary_opts]]
        inner = getattr(command, "commands", {})
        return [" ".join([path, *flags])] + [
            line for name in sorted(inner) for line in walk(f"{path} {name}", inner[name])
        ]

    return walk("$ plait", typer.main.get_command(app))


if __name__ == "__main__":
    (FIXTURES / "public_api.txt").write_text("\n".join(public_api()) + "\n")
    pinned = json.loads((FIXTURES / "golden_batches.json").read_text())
    rows = (f"{json.dumps(name)}: {json.dumps(pinned.get(name) or golden_batch(name))}" for name in golden_names())
    (FIXTURES / "golden_batches.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
