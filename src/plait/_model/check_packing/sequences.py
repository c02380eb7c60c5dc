"""The stream to check, and a few sequences for it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np

from plait._core.errors import SpecError, show, suggest
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec import Spec
from plait._model.pack_trial import Sequence
from plait._model.trials import random_rows

_MOST_SEQUENCES = 6
_WIDEST_WINDOW = 4096
_FAR = 300  # Falcon's ALiBi counts a pack's columns in bfloat16, which is exact up to 256


def find_stream(spec: Spec, name: str | None) -> StreamNode:
    streams = spec._compiled.all_streams
    if not streams:
        raise SpecError("The spec has no stream of tokens, so there is nothing to pack.")
    if name is None:
        return max(streams.values(), key=lambda node: (node.where.main, node.layout.packed is not None))
    if name not in streams:
        raise SpecError(f"The spec has no stream {show(name)}. {suggest(name, streams)}.")
    return streams[name]


def random_sequences(node: StreamNode, config: Any) -> list[Sequence]:
    """The first is longer than the model's sliding window, if a row can be, and puts the others far into the pack."""
    window = getattr(config, "local_attention", None) or getattr(config, "sliding_window", None)
    longer = max(window + 8 if window and window <= _WIDEST_WINDOW else 0, _FAR)
    return [{"input_ids": row} for row in reversed(random_rows(config, longer=longer, limit=node.limit))]


def sequences_of(
    spec: Spec, node: StreamNode, records: Iterable[Mapping[str, Any]], tables: Mapping[str, Any] | None
) -> list[Sequence]:
    main = node.name if node.where.main else None
    plain = Spec(spec.fields, main=main, outputs={"it": node.path.replace("/", ".")}, adapter=spec.adapter)
    sequences = []
    for record in islice(records, _MOST_SEQUENCES):  # one at a time, as all of them may not fit a fixed width
        stream = plain.collate([record], epoch=0, tables=tables, return_tensors="np")["it"]
        if "seq_idx" in stream:
            numbers = stream["seq_idx"]
        else:
            numbers = np.where(stream["attention_mask"], np.arange(len(stream["input_ids"]))[:, None], -1)
        keys = [key for key in ("input_ids", "token_type_ids") if key in stream]
        sequences += [
            {key: stream[key][numbers == number] for key in keys} for number in np.unique(numbers[numbers >= 0])
        ]
    if len(sequences) < 2:
        raise SpecError(
            f"A leak needs two sequences to show, and the records give {len(sequences)}. Pass more, or none."
        )
    return sequences[:_MOST_SEQUENCES]
