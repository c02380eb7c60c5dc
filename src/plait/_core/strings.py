"""The common start of some strings."""

from __future__ import annotations

from collections.abc import Sequence


def common_start(texts: Sequence[str]) -> str:
    """Do what `os.path.commonprefix` does, which Python 3.15 deprecates."""
    first, last = min(texts, default=""), max(texts, default="")
    return first[: next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]
