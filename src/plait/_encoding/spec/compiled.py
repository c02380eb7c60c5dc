"""A spec's fields as nodes, and what follows from all of them together."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import SpecError, show, suggest
from plait._core.ragged import Array
from plait._encoding.fields.compiling import compile_fields, require_unique
from plait._encoding.fields.custom import CustomNode
from plait._encoding.fields.custom_checks import is_custom, is_users_own
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.labels.annotation import Annotation
from plait._encoding.fields.node import Node, Placement
from plait._encoding.fields.streams.chat import Chat
from plait._encoding.fields.streams.documents import vocabulary_of
from plait._encoding.fields.streams.rendered import RenderedNode
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.fields.streams.text import is_text
from plait._encoding.spec.batch import MODEL_INPUTS
from plait._encoding.spec.declaration import Declaration
from plait._encoding.spec.unread import SPLIT_COLUMNS, UnreadColumnCheck
from plait._input.adapters import conversations
from plait._input.reading import Wanted
from plait._input.records import ID_COLUMNS
from plait._input.token_documents import TOKENS_COLUMN
from plait._input.unread import JUDGMENTS, Needed


class CompiledSpec:
    """The engine's side of a `Spec`.

    Attributes:
        nodes: The top-level fields, in the order in which they are encoded and laid out.
        entries: The keys of a batch, unless `outputs` chooses others.
        main_keys: The keys that `batch.main` has, if the batch has them.
        row_bounds: If a record has several rows, the name of the array that says which are each record's.
        spread: The group whose members may become rows of their own in inference.
        found_classes: What `prepare` has found for the fields that leave their classes open.
    """

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.adapter, self.main, self.keep = declaration.adapter, declaration.main, declaration.keep
        self.inference = declaration.new_tokens is not None
        self.found_classes: dict[str, Sequence[Any]] = {}
        self.nodes = compile_fields(
            declaration.fields, Placement("", new_tokens=declaration.new_tokens), main=self.main
        )
        self.groups = [node for node in self.nodes if isinstance(node, GroupNode)]
        self.streams = {node.name: node for node in self.nodes if isinstance(node, StreamNode)}
        self.custom_nodes = [node for node in self._all_nodes() if isinstance(node, CustomNode)]
        self.sort_columns = [
            picker.sort_column for group in self.groups for picker in group.pickers if picker.take.sort
        ]

        self.outputs = None
        if declaration.outputs is not None:
            self.outputs = {key: tuple(path.split(".")) for key, path in declaration.outputs.items()}
        self.has_custom_main = is_custom(declaration.fields.get(self.main or ""))
        if self.main is not None and self.main not in self.streams and not self.has_custom_main:
            cure = suggest(self.main, self.streams)
            raise SpecError(f"main= must name a stream or a field of your own, which {show(self.main)} is not. {cure}.")
        main_stream = self.streams.get(self.main or "")
        self.entries = [*main_stream.inputs, *main_stream.extras] if main_stream else []
        self.entries += [key for node in self.nodes for key in node.keys if key != self.main]
        require_unique(self.entries, "The batch")
        self.main_keys = self.keys_for_model(main_stream.inputs if main_stream else ())

        self.row_bounds = next((node.row_bounds for node in self.nodes if node.row_bounds), None)
        self.spread = next((group for group in self.groups if group.spreads), None)
        if sum(group.spreads for group in self.groups) + bool(self.row_bounds) > 1:
            raise SpecError("A group with spread=True must be all that makes several rows of a record. Leave it out.")

    def keys_for_model(self, inputs: Collection[str]) -> frozenset[str]:
        """Return the keys of `batch.main`, given those of the main stream's own dict."""
        if self.outputs:
            parents = ((), (self.main,))
            inputs = [key for key, path in self.outputs.items() if path[-1] in inputs and path[:-1] in parents]
        annotations = [node for node in self.nodes if isinstance(node, Annotation) and node.stream.name == self.main]
        return MODEL_INPUTS.union(inputs, *(node.model_keys for node in annotations))

    def _all_nodes(self) -> Iterator[Node]:
        """Yield the top-level nodes, with each group's own nodes in its place."""
        for node in self.nodes:
            yield from node.nodes if isinstance(node, GroupNode) else [node]

    @cached_property
    def all_streams(self) -> dict[str, StreamNode]:
        """The batch's streams, by the names that users give them, such as "query" and "passages.text"."""
        return {node.path.replace("/", "."): node for node in self._all_nodes() if isinstance(node, StreamNode)}

    @cached_property
    def text_streams(self) -> list[RenderedNode]:
        """Every stream of text, also those that a user's field reads."""
        streams = [*self.all_streams.values(), *(each for node in self.custom_nodes for each in node.streams.values())]
        return [node for node in streams if isinstance(node, RenderedNode)]

    @property
    def custom_classes(self) -> list[type]:
        """The classes of the user's own fields. Pickling these beside a store's path makes a worker import them."""
        fields = [field for group in self.groups for field in group.field.fields.values()]
        return [type(field) for field in (*self.declaration.fields.values(), *fields) if is_users_own(field)]

    @property
    def choice_tokens(self) -> dict[str, list[list[int]]]:
        """For each stream with choices, the ids of each choice."""
        return {name: node.choices.tokens for name, node in self.all_streams.items() if node.choices}

    @cached_property
    def prompts(self) -> dict[str, list[int]]:
        """The `prompt` of each stream that has one, by its key in the batch, which is "" for the main stream."""
        streams = {"" if node.where.main else name: node for name, node in self.all_streams.items()}
        for key, path in (self.outputs or {}).items():
            if node := self.all_streams.get(".".join(path)):
                streams[key] = node
        return {key: node.prompt for key, node in streams.items() if node.prompt}

    def group(self, name: str) -> GroupNode:
        return next(group for group in self.groups if group.name == name)

    @cached_property
    def query(self) -> Node | str | None:
        """In retrieval, the field that holds a record's query, or its column if only the members hold it."""
        column = self.adapter.built_in.split_by if self.adapter else None
        name = next((group.query.name for group in self.groups if group.query), column)
        return next((node for node in self.nodes if node.name == name), name)

    def subject_keys(self, arrays: Arrays, stored: Array, name: str) -> Array | None:
        """Return each record's subject of this name, from the first field that gives it one. None if no field can."""
        found = [node.subjects(arrays, stored)[name] for node in self.nodes if name in node.subject_names]
        return reduce(lambda first, later: np.where(first, first, later), found) if found else None

    @property
    def is_table(self) -> bool:
        """Whether the records are a table's rows, whose ids are stored."""
        return self.adapter is not None and self.adapter.name == "table"

    @property
    def varies(self) -> bool:
        return any(node.varies for node in self.nodes)

    @property
    def reads_images(self) -> bool:
        return any(node.reads_images for node in self.nodes)

    @property
    def reads_today(self) -> bool:
        return any(node.renderer.reads_today for node in self.text_streams)

    @cached_property
    def unread_check(self) -> UnreadColumnCheck:
        known = _with_top_columns([column for node in self.nodes for column in (*node.reads, *node.also_reads)])
        training = not self.inference
        learns = training and self._has_targets
        if self.adapter is None:
            return UnreadColumnCheck(known, self._needed_without_adapter, {}, training, learns)
        adapter = self.adapter.built_in
        known = known.union(adapter.columns).difference(adapter.common_names)
        return UnreadColumnCheck(known, adapter.needed, adapter.hints, training, learns)

    @property
    def _needed_without_adapter(self) -> Needed | None:
        """The columns that may not stay unread: an answer that is judged bad must not be learnt."""
        if self._has_chats:
            return conversations.NEEDED
        return Needed(in_training=JUDGMENTS) if self.is_for_encoder_decoder else None

    @property
    def is_for_encoder_decoder(self) -> bool:
        """Whether a stream beside the main one has labels, as a decoder's target has."""
        has_target = any("labels" in node.inputs and not node.where.main for node in self.streams.values())
        return has_target and bool(self.main)

    @property
    def _has_chats(self) -> bool:
        return any(isinstance(node.field, Chat) for node in self.text_streams)

    @property
    def _has_targets(self) -> bool:
        """Whether the batch is for learning. A single stream without labels can only be embedded."""
        has_labels = any(node.has_labels for node in self.streams.values())
        return has_labels or len(self.nodes) > min(len(self.streams), 1)

    def source_columns(self) -> Wanted:
        """Tell the reader every top-level column that a record may be asked for."""
        adapter = self.adapter.built_in if self.adapter else None
        read = _with_top_columns([*(column for node in self.nodes for column in node.reads), *self.sort_columns])
        read = read.union(adapter.columns if adapter else ())
        read = read.union(column for node in self.nodes for column in node.also_reads)
        read = read.union(SPLIT_COLUMNS if self.unread_check.learns else ())
        texts = [node for node in self.text_streams if is_text(node) and not node.where.in_group]
        kept = _with_top_columns(list(self.keep))
        takes = [take for group in self.groups if group.reads_images for take in group.takes]
        return Wanted(
            names=read | kept,
            watches=self.unread_check,
            as_text=frozenset(column for node in texts for column in node.renderer.slots),
            as_given=kept - read,
            has_chats=self._has_chats,
            layout=adapter.layout if adapter else None,
            words=str(self.adapter.options.get("words", "")) if self.adapter else "",
            tags=str(self.adapter.options.get("tags", "")) if self.adapter else "",
            vocabulary=None if TOKENS_COLUMN in kept else vocabulary_of(self.nodes),
            has_images=self.reads_images,
            as_arrays=frozenset(column for node in self.custom_nodes for column in node.array_columns) - kept,
            constants=tuple(str(value) for take in takes for _, value in sorted((take.constants or {}).items())),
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

    def dataset_arrays(self, arrays: Arrays, stored: Array) -> dict[str, Array]:
        """Return the stored arrays, with those that follow from all of a dataset's `stored` records."""
        for node in self.custom_nodes:
            node.check_stored(arrays)
        complete = dict(arrays)
        for group in self.groups:
            complete |= group.dataset_arrays(arrays, stored)
        return complete

    def arrange(self, out: dict[str, Any]) -> dict[str, Any]:
        """Turn an entry for each field into the batch's own keys: the main stream's first, or those of `outputs`."""
        batch = out
        if self.main is not None and isinstance(out[self.main], dict):
            others = {key: value for key, value in out.items() if key != self.main}
            if self.has_custom_main:  # its keys are not known before this
                require_unique([*out[self.main], *others], "The batch")
            batch = out[self.main] | others
        if self.outputs is None:
            return batch
        tree = out | batch
        selected = {key: self._find(tree, path) for key, path in self.outputs.items()}
        return {key: value for key, value in selected.items() if value is not None}

    def _find(self, tree: Any, path: tuple[str, ...]) -> Any:
        """Follow a path of `outputs`. In inference, return None for what only training has, such as labels."""
        for step in path:
            if isinstance(tree, dict) and step in tree:
                tree = tree[step]
            elif self.inference:
                return None
            else:
                cure = suggest(step, tree) if isinstance(tree, dict) else "Nothing lies below that array"
                raise SpecError(f"outputs= names {'.'.join(path)!r}, but the batch has no {step!r} there. {cure}.")
        return tree


def _with_top_columns(paths: list[str]) -> frozenset[str]:
    """Return the dotted paths, and the top-level column of each."""
    return frozenset(top for path in paths for top in (path, path.partition(".")[0]))
