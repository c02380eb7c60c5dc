"""A spec's fields as nodes, and the keys of its batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plait._adapters import Adapter
from plait._core.errors import SpecError, show, suggest
from plait._fields.group import GroupNode
from plait._fields.node import Field
from plait._fields.scope import compile_fields, require_distinct
from plait._fields.stream import StreamNode
from plait._fields.table import ID_COLUMNS
from plait._spec.batch import MODEL_INPUTS


class Compiled:
    def __init__(
        self,
        fields: Mapping[str, Field],
        main: str | None,
        outputs: Mapping[str, str] | None,
        keep: Sequence[str],
        adapter: Adapter | None,
        new_tokens: int | None,
    ) -> None:
        self.nodes = compile_fields(fields, main=main, new_tokens=new_tokens)
        self.groups = [node for node in self.nodes if isinstance(node, GroupNode)]
        self.sort_columns = [take._sort_column for group in self.groups for take in group.takes if take.sort]
        self.streams = {node.name: node for node in self.nodes if isinstance(node, StreamNode)}
        self.main, self.keep, self.adapter, self.inference = main, keep, adapter, new_tokens is not None
        if main is not None and main not in self.streams:
            raise SpecError(f"main= must name a stream, which {show(main)} is not. {suggest(main, self.streams)}.")
        inputs = self.streams[main].inputs if main else ()
        require_distinct([*inputs, *(key for node in self.nodes for key in node.keys if key != main)], "The batch")
        self.outputs = None if outputs is None else {key: tuple(path.split(".")) for key, path in outputs.items()}
        renamed = [
            key for key, path in (self.outputs or {}).items() if path[-1] in inputs and path[:-1] in ((), (main,))
        ]
        self.main_keys = MODEL_INPUTS.union(renamed if self.outputs else inputs)

    def source_columns(self) -> frozenset[str]:
        """Every top-level column that a record may be asked for."""
        paths = [*(column for node in self.nodes for column in node.reads), *self.sort_columns, *self.keep]
        return _Columns(_tops(paths).union(self.adapter.columns if self.adapter else ()))

    def table_columns(self) -> frozenset[str]:
        return self.source_columns().union(ID_COLUMNS)

    def check_tables(self, names: Iterable[str]) -> None:
        known = sorted({group.table for group in self.groups if group.table})
        for name in names:
            if name not in known:
                cure = suggest(name, known) if known else "Name it in a Take, with table="
                raise SpecError(f"The spec takes no table named {show(name)}. {cure}.")

    def arrange(self, out: dict[str, Any]) -> dict[str, Any]:
        """From one entry a field to the batch's own keys."""
        if self.main is None:
            batch = out
        else:
            batch = out[self.main] | {key: value for key, value in out.items() if key != self.main}
        return batch if self.outputs is None else self._select(out | batch, self.outputs)

    def _select(self, tree: dict[str, Any], outputs: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
        selected = {}
        for key, path in outputs.items():
            value: Any = tree
            for step in path:
                if not isinstance(value, dict) or step not in value:
                    if self.inference:  # labels, and what only training has
                        break
                    cure = suggest(step, value) if isinstance(value, dict) else "Nothing lies below that array"
                    raise SpecError(f"outputs= names {'.'.join(path)!r}, but the batch has no {step!r} there. {cure}.")
                value = value[step]
            else:
                selected[key] = value
        return selected


def _tops(paths: list[str]) -> frozenset[str]:
    return frozenset(top for path in paths for top in (path, path.partition(".")[0]))


class _Columns(frozenset[str]):
    """In which "negative_1" stands for every numbered negative."""

    def __contains__(self, name: object) -> bool:
        stem = str(name).rstrip("0123456789")
        return super().__contains__(name) or (stem != name and super().__contains__(f"{stem}1"))
