"""From a batch to the columns that the library's losses take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from plait._core.errors import SpecError
from plait._encoding.spec.batch import Batch

_ALL = slice(None)
_LABELS = ("label", "labels", "score", "scores")


class Collator:
    """The trainer's `data_collator`. Each stream is a column, in the spec's order, and a group is one for each member.

    So `recipes.retrieval` gives anchor, positive and negatives. The label is a value named label(s) or score(s), of
    shape [records, members] if it is a group's, and is left out of a batch in which any is missing. The words that
    open a stream's template are its prompt, which a model may leave out of its pool.

    Args:
        router_mapping: For a model with a `Router`, the route of each field, such as `{"passages": "document"}`. For
            a mix it may hold such a mapping under each dataset's name.
    """

    def __init__(self, *, router_mapping: Mapping[str, Any] | None = None) -> None:
        self.valid_label_columns, self.router_mapping = list(_LABELS), dict(router_mapping or {})

    def __call__(self, batch: Batch) -> dict[str, Any]:
        prompts, label = batch.info._details.prompts if hasattr(batch, "info") else {}, _label(batch)
        dataset = batch.info.datasets[0] if hasattr(batch, "info") and batch.info.datasets else ""
        parts: list[tuple[str, Mapping[str, Tensor], slice]] = [("", batch.main, _ALL)] if "input_ids" in batch else []
        for name, field in batch.items():
            if isinstance(field, Mapping) and "owner" in field:
                size = _group_size(name, field["sizes"])
                streams = {f"{name}.{key}": each for key, each in field.items() if _is_stream(each)}
                for member in range(size):
                    parts += [(path, each, slice(member, None, size)) for path, each in streams.items()]
                if label is None and (scores := _label(field)) is not None:
                    label = scores.unflatten(0, (-1, size))
            elif _is_stream(field):
                parts.append((name, field, _ALL))
        # The trainer groups keys by prefix, so the fields' own names would not do: "doc" is a prefix of "doc_neg".
        flat: dict[str, Any] = {}
        for number, (path, stream, rows) in enumerate(parts):
            flat |= {f"text{number}_{key}": value for key, value in _column(stream, prompts, path, rows).items()}
            if route := route_of(self.router_mapping, dataset, path):
                flat[f"text{number}_task"] = route
        if label is not None:
            flat["label"] = label
        if dataset:
            flat["dataset_name"] = dataset
        return flat


def route_of(routes: Mapping[str, Any], dataset: str, path: str) -> str | None:
    """By the stream's dotted path or its group's name. The main stream, whose path is "", goes by "main"."""
    own = routes[dataset] if isinstance(routes.get(dataset), Mapping) else routes
    route = own.get(path or "main") or own.get(path.partition(".")[0])
    return route if isinstance(route, str) else None


def _is_stream(field: object) -> bool:
    return isinstance(field, Mapping) and "input_ids" in field


def _column(
    stream: Mapping[str, Tensor], prompts: Mapping[str, Sequence[int]], path: str, rows: slice
) -> dict[str, Any]:
    """Some rows of a stream, without the columns that are padding in all of them."""
    if "cu_seq_lens_q" in stream:
        raise SpecError('sentence-transformers pools over padded rows. Use layout="padded", and skip_padding(model).')
    used = stream["attention_mask"][rows].any(0)
    column: dict[str, Any] = {key: value[rows][:, used] for key, value in stream.items() if key != "labels"}
    if path in prompts and _all_open_with(column, prompts[path][:-1]):  # its last token may merge with the text
        column["prompt_length"] = len(prompts[path])
    return column


def _all_open_with(column: Mapping[str, Tensor], ids: Sequence[int]) -> bool:
    """A title may stand before a passage's prompt."""
    real = column["attention_mask"].bool()
    openings = column["input_ids"][real & (real.cumsum(1) <= len(ids))]
    return openings.tolist() == list(ids) * len(real)


def _group_size(name: str, sizes: Tensor) -> int:
    if sizes.min() != sizes.max():
        raise SpecError(
            f"sentence-transformers needs groups of one size, but {name!r} has from {int(sizes.min())} to "
            f'{int(sizes.max())} members. Pass short="repeat" to the recipe or the Take, or lower the group size.'
        )
    return int(sizes[0])


def _label(fields: Mapping[str, Any]) -> Tensor | None:
    for name in _LABELS:
        if isinstance(fields.get(name), Tensor) and (f"{name}_mask" not in fields or fields[f"{name}_mask"].all()):
            return fields[name]
    return None
