"""What the tests share: real tokenizers, seeded text and small files."""

import json
import subprocess
import sys
from functools import cache

import numpy as np
import transformers

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
ROBERTA = "FacebookAI/roberta-base"
XLMR = "FacebookAI/xlm-roberta-base"
BART = "facebook/bart-large-cnn"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PROSE = "owls hunt at night while rivers freeze and seven unbelievably quiet boats drift past 1984 harbour lights"
WORDS = _PROSE.split()


@cache
def tokenizer(name):
    """Shared between tests, so copy it before you change it."""
    return transformers.AutoTokenizer.from_pretrained(name)


def sentence(rng, least=1, most=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def peak_megabytes(path, spec):
    """Of a new process that prepares the file."""
    spec.save_pretrained(folder := path.with_name("spec"))
    code = """
import sys, plait
plait.prepare(sys.argv[1], plait.Spec.from_pretrained(sys.argv[2]), out=sys.argv[1] + ".store")
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    return int(subprocess.check_output([sys.executable, "-c", code, path, folder])) >> 10


def unpadded(stream, key="input_ids"):
    """A padded stream's rows as lists, without the padding."""
    masks = np.asarray(stream["attention_mask"]).astype(bool)
    return [row[mask].tolist() for row, mask in zip(np.asarray(stream[key]), masks, strict=True)]


def plain(batch):
    """A batch as nested lists, which compare with `==`."""
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    if isinstance(batch, list):
        return list(map(plain, batch))
    return batch.tolist() if hasattr(batch, "tolist") else batch
