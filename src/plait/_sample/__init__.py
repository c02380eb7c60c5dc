"""Small samples for the demo, the examples and the docs.

The texts and the sentiment labels are model-written. The scores are word overlaps, and the tokenizer is a byte-level
BPE trained on these texts.
"""

from pathlib import Path


def path(name: str) -> Path:
    return Path(__file__).parent / name
