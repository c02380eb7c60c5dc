"""A spec's fields as nodes, and the keys of its batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from plait._core.errors import SpecError, show, suggest
from plait._encoding.fields.chat import ChatNode
from plait._encoding.fields.group import Group, GroupNode
from plait._encoding.fields.node import Field, FieldPath, Node
from plait._encoding.fields.scope import compile_fields, require_distinct
from plait._encoding.fields.stream import StreamNode
from plait._encoding.fields.text import TextNode
from plait._encoding.spec.accounting import UnreadColumnCheck
from plait._encoding.spec.batch import MODEL_INPUTS
from plait._encoding.spec.split_columns import SPLIT_COLUMNS
from plait._input.adapters import Adapter, conversations
from plait._input.reading import Wanted
from plait._input.records import ID_COLUMNS
from plait._input.unread import JUDGMENTS, Needed


class CompiledSpec:
    """`nodes` are the top-level fields, in the order in which they are encoded and laid out.

    `entries` are the keys of a batch, unless `outputs` chooses others. If a record has several rows, the column
    `row_bounds` says how many.
    """

    def __init__(
        self,
        fields: Mapping[str, Field],
        main: str | None,
        outputs: Mapping[str, str] | None,
        keep: Sequence[str],
        adapter: Adapter | None,
        new_tokens: int | None,
    ) -> None:
        self.nodes = compile_fields(fields, FieldPath("", new_tokens=new_tokens), main=main)
        for node in self.nodes:
            node.meet(self.nodes)
        self.groups = [node for node in self.nodes if isinstance(node, GroupNode)]
        self._declared_groups = [field for field in fields.values() if isinstance(field, Group)]
        self.sort_columns = [take._sort_column for group in self.groups for take in group.takes if take.sort]
        self.streams = {node.name: node for node in self.nodes if isinstance(node, StreamNode)}
        self.main, self.keep, self.adapter, self.inference = main, keep, adapter, new_tokens is not None
        if main is not None and main not in self.streams:
            raise SpecError(f"main= must name a stream, which {show(main)} is not. {suggest(main, self.streams)}.")
        inputs = self.streams[main].inputs if main else ()
        extras = self.streams[main].extras if main else ()
        self.entries = [*inputs, *extras, *(key for node in self.nodes for key in node.keys if key != main)]
        require_distinct(self.entries, "The batch")
        self.outputs = None if outputs is None else {key: tuple(path.split(".")) for key, path in outputs.items()}
        renamed = [
            key for key, path in (self.outputs or {}).items() if path[-1] in inputs and path[:-1] in ((), (main,))
        ]
        self.main_keys = MODEL_INPUTS.union(
            renamed if self.outputs else inputs, *(node.model_keys for node in self.nodes if main in node.needs)
        )
        self.row_bounds = next((node.row_bounds for node in self.nodes if node.row_bounds), None)
        self.spread = next((group for group in self.groups if group.spreads), None)
        if sum(group.spreads for group in self.groups) + bool(self.row_bounds) > 1:
            raise SpecError("A group with spread=True must be all that makes several rows of a record. Leave it out.")

    @cached_property
    def all_streams(self) -> dict[str, StreamNode]:
        """By the names that users give them, such as "query" and "passages.text"."""
        nodes = (inner for node in self.nodes for inner in (node.nodes if isinstance(node, GroupNode) else [node]))
        return {node.path.replace("/", "."): node for node in nodes if isinstance(node, StreamNode)}

    @property
    def choice_tokens(self) -> dict[str, list[list[int]]]:
        """For each stream with choices, the ids of each."""
        return {name: node.choices.tokens for name, node in self.all_streams.items() if node.choices}

    @cached_property
    def prompts(self) -> dict[str, list[int]]:
        """Those of the streams that have one, by their place in the batch, which is "" for the main stream."""
        streams = {"" if node.where.main else name: node for name, node in self.all_streams.items()}
        for key, path in (self.outputs or {}).items():
            if node := self.all_streams.get(".".join(path)):
                streams[key] = node
        return {place: node.prompt for place, node in streams.items() if node.prompt}

    def group(self, name: str) -> GroupNode:
        return next(group for group in self.groups if group.name == name)

    @cached_property
    def query(self) -> Node | str | None:
        """In retrieval, the field that holds a record's query, or its column if only the members hold it."""
        column = self.adapter.built_in.split_by if self.adapter else None
        name = next((group.positives_of for group in self._declared_groups if group.positives_of), column)
        return next((node for node in self.nodes if node.name == name), name)

    @property
    def is_table(self) -> bool:
        """Whether the records are a table's rows, whose ids are stored."""
        return self.adapter is not None and self.adapter.name == "table"

    @property
    def varies(self) -> bool:
        return any(node.varies for node in self.nodes)

    @property
    def reads_today(self) -> bool:
        return any(node.reads_today for node in self.nodes)

    @cached_property
    def watch(self) -> UnreadColumnCheck:
        known = _tops([column for node in self.nodes for column in (*node.reads, *node.also_reads)])
        training, learns = not self.inference, self._has_targets and not self.inference
        if self.adapter is None:
            return UnreadColumnCheck(known, self._needed_without_adapter, {}, training, learns)
        own = self.adapter.built_in
        return UnreadColumnCheck(
            known.union(own.columns).difference(own.common_names), own.needed, own.hints, training, learns
        )

    @property
    def _needed_without_adapter(self) -> Needed | None:
        """An answer that is judged bad must not be learnt, whether it is in a chat or a stream of its own."""
        if self._has_chats:
            return conversations.NEEDED
        has_target = any("labels" in node.inputs and not node.where.main for node in self.streams.values())
        return Needed(in_training=JUDGMENTS) if has_target and self.main else None

    @property
    def _has_chats(self) -> bool:
        return any(isinstance(node, ChatNode) for node in self.all_streams.values())

    @property
    def _has_targets(self) -> bool:
        """Whether there is more than one plain stream, which could only be embedded."""
        has_labels = any({"labels", "shift_labels"}.intersection(node.inputs) for node in self.streams.values())
        return has_labels or len(self.nodes) > min(len(self.streams), 1)

    def source_columns(self) -> Wanted:
        """Every top-level column that a record may be asked for."""
        adapter = self.adapter.built_in if self.adapter else None
        read = _tops([*(column for node in self.nodes for column in node.reads), *self.sort_columns])
        read = read.union(adapter.columns if adapter else ())
        read = read.union(column for node in self.nodes for column in node.also_reads)
        read = read.union(SPLIT_COLUMNS if self.watch.learns else ())
        slots = {column for node in self.nodes if isinstance(node, TextNode) for column in node.slots}
        kept = _tops(list(self.keep))
        return Wanted(
            names=read | kept,
            watches=self.watch,
            as_text=frozenset(slots),
            as_given=kept - read,
            has_chats=self._has_chats,
            layout=adapter.layout if adapter else None,
            words=str(self.adapter.options.get("words", "")) if self.adapter else "",
            tags=str(self.adapter.options.get("tags", "")) if self.adapter else "",
        )

    def table_columns(self) -> Wanted:
        wanted = self.source_columns()
        return replace(wanted, names=wanted.names.union(ID_COLUMNS))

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
