"""`fast=True`: strings go in, and ids come out for those on which a faster library than `tokenizers` is exact.

gigatoken takes byte-level BPE, and tokie takes WordPiece and Unigram, which gigatoken lacks. Each gets only pipelines
that were fuzzed against `tokenizers`. On top of that it must pass some probes, and a sample of every call is checked.
"""

from __future__ import annotations

import json
import string
import threading
import warnings
from collections.abc import Callable

import numpy as np

from plait._core.errors import Error, show
from plait._core.ragged import Ragged
from plait._encoding.text.fast_gigatoken import Gigatoken
from plait._encoding.text.fast_tokie import Tokie

_CHECK_ONE_IN = 256  # texts
_CHECKED_CHARACTERS = 2000  # of one text
_MANY_CHARACTERS = 500_000  # in one call: enough that a user would wonder why they are slow
_PROBES = [
    "Owls hunt at night.",
    " I'm sure they'LL say it's 1,234,567.890 (or 42%)...  isn't it?\n\nYes --\r\n  no \n",
    " ".join(string.punctuation) + string.punctuation + string.digits + string.ascii_letters,
    "a" * 100 + " " + "a" * 101,
    "trailing  ",
    "\nleading",
]


class FastEncoder:
    """Gives the same ids as the function `exact`, for the `tokenizer.json` in `definition`. It is thread-safe."""

    def __init__(self, definition: str, exact: Callable[[list[str]], Ragged]) -> None:
        self._exact = exact
        self._lock = threading.Lock()
        self._said: set[str] = set()
        self._library: Gigatoken | Tokie | None = None
        config = json.loads(definition)
        try:
            if Gigatoken.supports(config):
                self._library = Gigatoken(config)
            elif Tokie.supports(config):
                self._library = Tokie(config, exact)
            else:
                self._give_up("no faster library is known to be exact on its kind or its options")
        except ImportError as error:
            raise Error(f"fast=True needs the {error.name} package. Install plait's extra `fast`.") from error
        except ValueError as error:
            self._give_up(str(error))
        self._check(_PROBES)

    @property
    def is_in_use(self) -> bool:
        return self._library is not None

    @property
    def spells_bytes(self) -> bool:
        """Whether its ids spell each text that it takes byte for byte, so that offsets can be counted from them."""
        return isinstance(self._library, Gigatoken)

    def encode(self, texts: list[str]) -> tuple[list[int], Ragged]:
        """Return the indices of the texts that it could encode, in order, and their ids."""
        if texts:
            sample = texts[len(texts[0]) % min(len(texts), _CHECK_ONE_IN) :: _CHECK_ONE_IN]
            self._check([text[:_CHECKED_CHARACTERS] for text in sample])
        if not (library := self._library):
            return [], Ragged.from_lists([])
        rows, ids = library.encode(texts)
        characters = sum(map(len, texts))
        if characters > _MANY_CHARACTERS and sum(len(texts[row]) for row in rows) < characters // 10:
            reason = f"{library.name} is not known to be exact on their characters or their added tokens"
            self.warn_once("most texts in a part of the input", reason)
        return rows, ids

    def warn_once(self, what: str, reason: str) -> None:
        """Say that `fast` is off for something, unless that has been said."""
        with self._lock:
            is_new = what not in self._said
            self._said.add(what)
        if is_new:
            warnings.warn(f"fast=True is off for {what}, because {reason}. The ids are exact.", stacklevel=2)

    def _check(self, texts: list[str]) -> None:
        """Stop using the library if it gets any of these texts wrong."""
        if not (library := self._library):
            return
        rows, ids = library.encode(texts)
        taken = [texts[row] for row in rows]
        for text, given, right in zip(taken, ids, self._exact(taken), strict=True):
            if not np.array_equal(given, right):
                self._give_up(f"{library.name} gives other ids for {show(text)}")
                return

    def _give_up(self, reason: str) -> None:
        self._library = None
        self.warn_once("one tokenizer", reason)
