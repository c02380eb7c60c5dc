"""The chat templates that TRL ships, each on a small vocabulary of its own, and ways to write and read a chat."""

import importlib.util
import re
import warnings
from functools import cache
from itertools import groupby
from pathlib import Path

import tokenizers
import transformers
from support import WORDS

import plait

_TRL = importlib.util.find_spec("trl")
FOLDER = Path(_TRL.origin).with_name("chat_templates") if _TRL else None
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja")) if FOLDER else []

_SPECIAL = re.compile(r"<[|｜][\w▁:.]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|<sop>|\[/?[A-Z_]{4,}\]|\[gMASK\]")
_ORDINARY = re.compile(r"</?(?:think|tool_call|tool_response)>")
_BUILT_FROM_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]


@cache
def _vocabulary():
    """Train a byte-level BPE that joins a space to a word and line breaks to each other, as real vocabularies do."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer, made.decoder = byte_level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    made.train_from_iterator([" ".join([*WORDS, "yes user assistant"]), "\n\n", "\n    "], trainer)
    return made.to_str()


@cache
def chat_tokenizer(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    backend = tokenizers.Tokenizer.from_str(_vocabulary())
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    made.add_special_tokens({"additional_special_tokens": sorted({*_SPECIAL.findall(source), *_BUILT_FROM_ROLES})})
    made.add_tokens(sorted(set(_ORDINARY.findall(source))))
    made.chat_template = source
    return made


def system(text, **rest):
    return {"role": "system", "content": text, **rest}


def user(text, **rest):
    return {"role": "user", "content": text, **rest}


def assistant(text, **rest):
    return {"role": "assistant", "content": text, **rest}


def result(text):
    return {"role": "tool", "content": text, "name": "weather", "tool_call_id": "call00001"}


def call(arguments, name="weather"):
    return {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name="weather", key="town", description="Tells the weather"):
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "Which"}}, "required": [key]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def quietly(action, *arguments, **options):
    """Call `action`, and return its result and the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outcome = action(*arguments, **options)
    return outcome, "\n".join(str(each.message) for each in caught if each.category is UserWarning)


def learnt_runs(tok, ids, labels):
    """Return the text of each run of supervised tokens."""
    runs = groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
    return [tok.decode([id for id, _ in run]) for is_learnt, run in runs if is_learnt]


def rows_of(tok, stream):
    """Return each row's text and its supervised runs."""
    rows = []
    for number, mask in enumerate(stream["attention_mask"] == 1):
        ids = stream["input_ids"][number][mask].tolist()
        labels = stream["labels"][number][mask].tolist() if "labels" in stream else [-100] * len(ids)
        rows.append((tok.decode(ids), learnt_runs(tok, ids, labels)))
    return rows


def all_of(source, spec, **options):
    """Prepare a source, and return all of it as one batch, with its notes."""
    data, _ = quietly(plait.prepare, source, spec, **options)
    (batch,) = plait.Loader(data, batch_size=100_000, shuffle=False, return_tensors="np")
    return batch, data.summary.notes
