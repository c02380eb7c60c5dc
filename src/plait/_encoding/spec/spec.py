"""The declaration of a batch."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from plait._core.arguments import require_count, suggests_options
from plait._core.errors import SpecError, show, suggest
from plait._encoding.fields.custom_checks import is_custom
from plait._encoding.fields.field import Field
from plait._encoding.fields.streams.stream import Stream
from plait._encoding.spec import saving
from plait._encoding.spec.batch import Batch
from plait._encoding.spec.classes import with_found_classes
from plait._encoding.spec.collating import collate
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.declaration import Declaration
from plait._input.adapters import Adapter
from plait._input.reading import Source


@suggests_options
class Spec:
    """Says what a batch holds, once for training, evaluation and inference.

    Args:
        fields: The batch's entries by name.
        main: The stream whose keys sit at the top level, so that `model(**batch.main)` works. By default the only
            field, if that is a stream or a field of your own.
        outputs: If given, the batch has just these keys, each from a dotted path: {"q": "query.input_ids"}.
        keep: Columns to hand on as they are, in `batch.info.raw`.
        adapter: Turns the layouts that files have into the columns that the fields read. `plait.adapters` has them.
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
        if adapter is not None and not isinstance(adapter, Adapter):
            raise SpecError(
                f"adapter must come from plait.adapters or be a recipe's, not {show(adapter)}. To change records with "
                "a function, pass plait.Source(path, map=function)."
            )
        if isinstance(fields, Mapping):
            fields = dict(fields)
            if main is None and len(fields) == 1:
                main = next(
                    (name for name, each in fields.items() if isinstance(each, Stream) or is_custom(each)), None
                )
        keep = (keep,) if isinstance(keep, str) else tuple(keep)
        outputs = None if outputs is None else dict(outputs)
        self._compiled = CompiledSpec(Declaration(adapter, fields, keep, main, None, outputs))
        if not self._compiled.custom_nodes:  # a user's code is never called without records
            self.collate([], epoch=0, return_tensors="np")  # finds a wrong path in `outputs` now, not after `prepare`

    @property
    def fields(self) -> Mapping[str, Field]:
        return MappingProxyType(self._compiled.declaration.fields)

    @property
    def adapter(self) -> Adapter | None:
        return self._compiled.adapter

    def collate(
        self,
        records: Iterable[Mapping[str, Any]] | Source,
        *,
        epoch: int | None = None,
        seed: int = 0,
        tables: Mapping[str, Any] | None = None,
        return_tensors: Literal["pt", "np"] = "pt",
    ) -> Batch:
        """Return the batch that a `Loader` with this seed gives for these records in this epoch. None is skipped.

        A table is a mapping from ids to rows, or else any source, which is then read on each call.
        """
        return collate(self._compiled, records, epoch, int(seed), tables or {}, return_tensors)

    def for_inference(self, *, max_new_tokens: int = 0) -> Spec:
        """Return a spec for the same prompts without their answers.

        A stream with an answer ends before it, after the generation prompt, and is padded on the left; if it must be
        cut, it leaves `max_new_tokens` of its limit free. Labels and values are optional, and a group holds all its
        members in file order.
        """
        require_count("max_new_tokens", max_new_tokens, least=0)
        spec = _declared(self._compiled.declaration._replace(new_tokens=max_new_tokens))
        spec._compiled.found_classes = self._compiled.found_classes
        return spec

    def only(self, stream: str) -> Spec:
        """Return a spec of one stream alone, which gives exactly the ids that the stream has in this spec.

            corpus = plait.prepare("corpus.jsonl", spec.only("passages.text"))

        A top-level stream reads the same records. A group's reads the rows of a table, and the dataset that it gives
        has their `ids` and serves as that table.
        """
        return _declared(_only(self._compiled, stream))

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Write `spec.json` and the tokenizers. Nothing in them is code.

        If the spec has one tokenizer and the folder has none, it is also written where `AutoTokenizer` finds it.
        """
        declaration = with_found_classes(self._compiled).declaration._asdict()
        saving.save(declaration, Path(directory))
        saving.add_tokenizer(declaration, Path(directory))

    @classmethod
    def from_pretrained(cls, directory: str | os.PathLike[str]) -> Spec:
        return saving.load(Path(directory), lambda arguments: _declared(Declaration(**arguments)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return False
        return self._compiled.declaration.fingerprint() == other._compiled.declaration.fingerprint()

    def __hash__(self) -> int:
        return hash(tuple(self.fields))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name!r}: {type(field).__name__}" for name, field in self.fields.items())
        return f"Spec({{{fields}}}){'.for_inference()' if self._compiled.inference else ''}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _declared, (self._compiled.declaration,)


def as_spec(compiled: CompiledSpec) -> Spec:
    """Wrap the engine's side of a spec in the class that users know."""
    spec = Spec.__new__(Spec)
    spec._compiled = compiled
    return spec


def _declared(declaration: Declaration) -> Spec:
    return as_spec(CompiledSpec(declaration))


def _only(compiled: CompiledSpec, stream: str) -> Declaration:
    streams = compiled.all_streams
    if any(node.path.replace("/", ".") == stream for node in compiled.custom_nodes):
        raise SpecError(f"only() takes a built-in stream. For {stream!r} alone, make a Spec of that field.")
    if not isinstance(stream, str) or stream not in streams:
        raise SpecError(f"The spec has no stream {show(stream)}. {suggest(stream, streams)}.")
    node = streams[stream]
    if node.borrows or getattr(node.field, "share_cut", False):
        cause = "shares its cut with the other members"
        if node.borrows:
            cause = f"borrows the tokens of {show(node.borrows[0])}"
        raise SpecError(f"{stream!r} {cause}, so alone it would not have the same ids. Use the whole spec.")
    alone = compiled.declaration._replace(fields={node.name: node.field}, main=node.name, outputs=None)
    if not node.where.in_group:
        return alone
    adapter = Adapter("table", {"of": compiled.adapter.name} if compiled.adapter else {})
    return alone._replace(keep=(), adapter=adapter, new_tokens=None)
