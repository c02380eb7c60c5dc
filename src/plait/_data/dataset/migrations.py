"""Stores of earlier revisions: finding them, and making up what they lack."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from plait._core.arrays import IS_USABLE, RECORD_KEYS
from plait._core.errors import StoreError
from plait._data.store.cache import SOURCE
from plait._data.store.folder import snapshots
from plait._data.store.manifest import Manifest, read_manifest
from plait._data.store.store import Store
from plait._encoding.chat.options import templates_of
from plait._encoding.fields.node import Node, compile_field
from plait._encoding.fields.streams.chat import Chat
from plait._encoding.fields.streams.choices import answer_of
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.text.backend import backend_of
from plait._encoding.text.rendered import Kind
from plait._encoding.text.token_row import TokenRow


def compiled_for(manifest: Manifest, today: CompiledSpec) -> CompiledSpec:
    """Return the spec as it lays out that store: with the tokens that the choices had when the store was made.

    A store holds those tokens from revision 3 on. In revision 2 they were as they are today.
    """
    is_revision_1 = manifest.revision == 1 and bool(today.choice_tokens)
    if not is_revision_1 and manifest.about.get("choices", today.choice_tokens) == today.choice_tokens:
        return today
    compiled = CompiledSpec(today.declaration)
    if is_revision_1:
        for group in compiled.groups:
            group.nodes[:] = map(_member_in_revision_1, group.nodes)
    for name, node in compiled.all_streams.items():
        if node.choices and is_revision_1:
            node.choices.use_tokens([_choice_in_revision_1(node, sample) for sample in node.choices.samples])
        elif node.choices:
            node.choices.use_tokens(manifest.about["choices"][name])
    return compiled


def _member_in_revision_1(node: Node) -> Node:
    """Revision 1 kept a member's choice in inference too."""
    if isinstance(node, StreamNode) and node.choices:
        return compile_field(node.field, replace(node.where, new_tokens=None))
    return node


def _choice_in_revision_1(node: StreamNode, sample: TokenRow) -> list[int]:
    """Revision 1 left out white space before an answer, ended a turn at its first control token, and added none."""
    assert node.tokenizer is not None
    backend, rendered = backend_of(node.tokenizer), sample.tokenized.rendered
    answer = next(span for span in rendered.spans if span.slot.supervise)
    if isinstance(node.field, Chat):
        text = rendered.segments[0]
        control = backend.control_pattern.search(text, answer.end)
        end = len(text) if control is None else control.end()
        if control and not backend.control_pattern.search(_templates_own_ending(node.field)):
            end = control.start()
        first, stop = sample.touching(0, rendered.turns[0][0], end)
    else:
        first, stop = sample.touching(answer.segment, answer.start, answer.end)
        stop += bool(stop < len(sample.ids) and backend.is_control[sample.ids[stop]])
    sample.kinds = np.zeros(len(sample.ids), np.uint8)
    sample.kinds[first:stop] = Kind.SUPERVISED
    return answer_of(sample)[1]


def _templates_own_ending(field: Chat) -> str:
    """Return what the chat template itself writes after the last answer."""
    answer = "918273645"
    template = templates_of(field.tokenizer, field.chat_template)["default"]
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": answer}]
    return template.render(chat, None, field.template_kwargs or {}, datetime.date.today()).rpartition(answer)[2]


def replaced_fingerprints(manifest: Manifest) -> dict[str, str] | None:
    """Return the fingerprints of the store that this one replaced, if both have the same plans.

    Revision 2 deleted such a store of revision 1, so that store's loader states have nowhere else to resume.
    """
    replaced = manifest.about.get("predecessor")
    return replaced["fingerprints"] if replaced and replaced["change"] is None else None


def earlier_stores(store: Store) -> Iterator[tuple[Path, Manifest]]:
    """Yield the stores of an earlier revision in this store's folder or, for a cached one, anywhere in the cache."""
    folders: list[Path] = []
    with suppress(OSError):
        folders += snapshots(store.folder)
        if (store.folder / SOURCE).exists():
            folders += sorted(path.parent for path in store.folder.parent.glob(f"*/{SOURCE}"))
    for folder in folders:
        with suppress(StoreError, OSError):
            if (manifest := read_manifest(folder)) and manifest.revision < store.manifest.revision:
                yield folder, manifest


def stores_with_the_same_records(store: Store) -> Iterator[Manifest]:
    """Yield the earlier stores whose records have the very same tokens, though their input's fingerprint may differ."""
    for folder, manifest in earlier_stores(store):
        if manifest.about["summary"] == store.manifest.about["summary"]:
            with suppress(StoreError, OSError):
                arrays = Store(folder, manifest).arrays
                if all(np.array_equal(arrays[name], store.arrays[name]) for name in (RECORD_KEYS, IS_USABLE)):
                    yield manifest
