"""The declaration of a batch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_count, suggests_options
from plait._core.errors import SpecError
from plait._encoding.fields.node import Field
from plait._encoding.fields.stream import Stream
from plait._encoding.spec import classes, keys, one_stream, saving
from plait._encoding.spec.batch import Batch
from plait._encoding.spec.collating import collate
from plait._encoding.spec.compiled import CompiledSpec
from plait._input.adapters import Adapter


@suggests_options
class Spec:
    """Says what a batch holds, once for training, evaluation and inference.

    Args:
        fields: The batch's entries by name.
        main: The stream whose keys sit at the top level, so that `model(**batch.main)` works. By default the only
            field, if that is a stream.
        outputs: If given, the batch has just these keys, each from a dotted path: {"q": "query.input_ids"}.
        keep: Columns to hand on as they are, in `batch.info.raw`.
        adapter: A recipe's way from the layouts that users have to its own columns, as another spec's `adapter`.
    """

    def __init__(
        self,
        fields: Mapping[str, Field],
        *,
        main: str | None = None,
        outputs: Mapping[str, str] | None = None,
        keep: str | Sequence[str] = (),
        adapter: Adapter | None = None,
    ) -> None:
        if main is None and isinstance(fields, Mapping) and len(fields) == 1:
            main = next((name for name, field in fields.items() if isinstance(field, Stream)), None)
        keep = (keep,) if isinstance(keep, str) else tuple(keep)
        arguments = {"fields": fields, "main": main, "outputs": outputs and dict(outputs), "keep": keep}
        self.__setstate__(arguments | {"adapter": adapter, "new_tokens": None})
        self.collate([], epoch=0, return_tensors="np")  # finds a wrong path in `outputs` now, not after `prepare`

    @property
    def fields(self) -> Mapping[str, Field]:
        return MappingProxyType(self._state["fields"])

    @property
    def adapter(self) -> Adapter | None:
        return self._compiled.adapter

    def collate(
        self,
        records: Iterable[Mapping[str, Any]],
        *,
        epoch: int | None = None,
        seed: int = 0,
        tables: Mapping[str, Any] | None = None,
        return_tensors: Literal["pt", "np"] = "pt",
    ) -> Batch:
        """The batch that a `Loader` with this seed gives for these records in this epoch. It never skips a record.

        A table is a mapping from ids to rows, or else any source, which is then read on each call.
        """
        epoch, seed = (int(number) if isinstance(number, np.integer) else number for number in (epoch, seed))  # type: ignore[assignment]
        records = list(records)
        spec = self._with_found_classes()
        found = classes.find_classes(spec.fields, spec._compiled, [records])
        for name in found.keys() - classes.classes_held(spec.fields).keys():
            raise SpecError(
                f"{name!r} has names for labels, and one batch cannot tell which classes there are. "
                "Pass classes=, or use the spec of a prepared dataset: data.spec."
            )
        return collate(
            (with_classes(spec, found) if found else spec)._compiled, records, epoch, seed, tables or {}, return_tensors
        )

    def for_inference(self, *, max_new_tokens: int = 0) -> Spec:
        """The same prompts without their answers.

        A stream with an answer ends before it, after the generation prompt, and is padded on the left; if it must be
        cut, it leaves `max_new_tokens` of its limit free. Labels and values are optional, and a group holds all its
        members in file order.
        """
        require_count("max_new_tokens", max_new_tokens, least=0)
        spec = self._from_state(self._state | {"new_tokens": max_new_tokens})
        spec._found = self._found
        return spec

    def only(self, stream: str) -> Spec:
        """One stream as the main stream of a spec of its own, with exactly the ids that it has in this one.

            corpus = plait.prepare("corpus.jsonl", spec.only("passages.text"))

        A top-level stream reads the same records. A group's reads the rows of a table, and the dataset that it gives
        has their `ids` and serves as that table.
        """
        return self._from_state(one_stream.only(self._state, self._compiled, stream))

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Write `spec.json` and the tokenizers. Nothing in them is code.

        If the spec has one tokenizer and the folder has none, it is also written where `AutoTokenizer` finds it.
        """
        saving.save(self._with_found_classes()._state, Path(directory))
        saving.add_tokenizer(self._state, Path(directory))

    @classmethod
    def from_pretrained(cls, directory: str | os.PathLike[str]) -> Spec:
        return saving.load(Path(directory), cls._from_state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and keys.fingerprint_of(self._state) == keys.fingerprint_of(other._state)

    def __hash__(self) -> int:
        return hash(tuple(self.fields))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name!r}: {type(field).__name__}" for name, field in self.fields.items())
        return f"Spec({{{fields}}})" + ".for_inference()" * self._compiled.inference

    def __getstate__(self) -> dict[str, Any]:
        return self._state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._compiled = CompiledSpec(**state)
        self._state = state | {"fields": dict(state["fields"])}
        self._found: dict[str, Sequence[Any]] = {}  # the classes that `prepare` has found for it

    def _with_found_classes(self) -> Spec:
        return with_classes(self, self._found) if self._found else self

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Spec:
        spec = cls.__new__(cls)
        spec.__setstate__(state)
        return spec


def declaration_of(spec: Spec) -> keys.Declaration:
    return dict(sorted(spec._state.items()))  # a loaded spec has them in another order


def compiled_of(spec: Spec) -> CompiledSpec:
    return spec._compiled


def with_classes(spec: Spec, found: classes.Found) -> Spec:
    if not any(node.finds_classes for node in spec._compiled.nodes):
        return spec
    return spec._from_state(spec._state | {"fields": classes.settled(spec.fields, spec._compiled, found)})


def classes_found(spec: Spec) -> classes.Found:
    return spec._found


def remember_classes(spec: Spec, found: classes.Found) -> None:
    spec._found.update(found)


def hold_tokenizers(spec: Spec) -> None:
    """Read their definitions now, in case their files go away."""
    for tokenizer in saving.tokenizers_in(spec._state):
        tokenizer.source = tokenizer.definition
