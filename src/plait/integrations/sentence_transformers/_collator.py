"""Turn a batch into the columns that the library's losses take, and give each dataset of a mix its loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from plait._core.errors import SpecError, show
from plait._encoding.spec.batch import Batch
from plait._model.images import has_images
from plait.integrations.sentence_transformers._library import NO_CROSS_ENCODER

_LABELS = ("label", "labels", "score", "scores")


class Collator:
    """The trainer's `data_collator`. Each stream is a column, in the spec's order, and so is each member of a group.

    So `recipes.retrieval` gives anchor, positive and negatives. The label is a value named label(s) or score(s), of
    shape [records, members] if it is a group's. A batch in which some record lacks it has no label. The words that
    open a stream's template are its prompt, which a model may leave out when it pools.

    Args:
        router_mapping: For a model with a `Router`, the route of each field, such as `{"passages": "document"}`. For
            a mix it may hold such a mapping under each dataset's name.
    """

    def __init__(self, *, router_mapping: Mapping[str, Any] | None = None) -> None:
        self.valid_label_columns = list(_LABELS)
        self.router_mapping = dict(router_mapping or {})

    def __call__(self, batch: Batch) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise SpecError(
                "Collator takes the batches of a prepared dataset, not rows of texts. Pass Records(data) to the "
                f"trainer, and batch_sampler=Sampler in its arguments. {NO_CROSS_ENCODER}"
            )
        if _holds_images(batch):
            raise SpecError(
                "Collator gives the library's losses only text, so the batch's images would be left out. Train with "
                "plait's Trainer and a loss_fn, or on the records themselves with the library's own collator."
            )
        info = getattr(batch, "info", None)
        prompts = info._details.prompts if info else {}
        dataset = info.datasets[0] if info and info.datasets else ""
        columns, label = _columns_and_label(batch)
        # The trainer groups keys by prefix, so the fields' own names would not do: "doc" is a prefix of "doc_neg".
        flat: dict[str, Any] = {}
        for number, (path, stream, rows) in enumerate(columns):
            flat |= {f"text{number}_{key}": value for key, value in _features(stream, rows, prompts.get(path)).items()}
            if route := route_of(self.router_mapping, dataset, path):
                flat[f"text{number}_task"] = route
        if label is not None:
            flat["label"] = label
        if dataset:
            flat["dataset_name"] = dataset
        return flat


def route_of(routes: Mapping[str, Any], dataset: str, path: str) -> str | None:
    """Look up a stream's route by its dotted path or its group's name. The main stream, "", goes by "main"."""
    own = routes[dataset] if isinstance(routes.get(dataset), Mapping) else routes
    route = own.get(path or "main") or own.get(path.partition(".")[0])
    return route if isinstance(route, str) else None


def _holds_images(fields: Mapping[str, Any]) -> bool:
    return has_images(fields) or any(_holds_images(each) for each in fields.values() if isinstance(each, Mapping))


def _is_stream(field: object) -> bool:
    return isinstance(field, Mapping) and "input_ids" in field


def _columns_and_label(batch: Batch) -> tuple[list[tuple[str, Mapping[str, Tensor], slice]], Tensor | None]:
    """Return each column as a stream's path, that stream and some of its rows, and the label if there is one."""
    columns: list[tuple[str, Mapping[str, Tensor], slice]] = []
    label = _label_in(batch)
    if "input_ids" in batch:
        columns.append(("", batch.main, slice(None)))
    for name, field in batch.items():
        if isinstance(field, Mapping) and "owner" in field:
            size = _group_size(name, field["sizes"])
            streams = {f"{name}.{key}": each for key, each in field.items() if _is_stream(each)}
            for member in range(size):
                columns += [(path, each, slice(member, None, size)) for path, each in streams.items()]
            if label is None and (scores := _label_in(field)) is not None:
                label = scores.unflatten(0, (-1, size))
        elif _is_stream(field):
            columns.append((name, field, slice(None)))
    return columns, label


def _features(stream: Mapping[str, Tensor], rows: slice, prompt: Sequence[int] | None) -> dict[str, Any]:
    """Return some rows of a stream, without the positions that are padding in all of them."""
    if "cu_seq_lens_q" in stream:
        raise SpecError('sentence-transformers pools over padded rows. Use layout="padded", and skip_padding(model).')
    used = stream["attention_mask"][rows].any(0)
    features: dict[str, Any] = {key: value[rows][:, used] for key, value in stream.items() if key != "labels"}
    if prompt and _all_open_with(features, prompt[:-1]):  # the prompt's last token may merge with the text
        features["prompt_length"] = len(prompt)
    return features


def _all_open_with(features: Mapping[str, Tensor], ids: Sequence[int]) -> bool:
    """Say whether every row starts with these ids. A passage's title may stand before its prompt."""
    real = features["attention_mask"].bool()
    openings = features["input_ids"][real & (real.cumsum(1) <= len(ids))]
    return openings.tolist() == list(ids) * len(real)


def _group_size(name: str, sizes: Tensor) -> int:
    if sizes.min() != sizes.max():
        raise SpecError(
            f"sentence-transformers needs groups of one size, but {name!r} has from {int(sizes.min())} to "
            f'{int(sizes.max())} members. Pass short="repeat" to the recipe or the Take, or lower the group size.'
        )
    return int(sizes[0])


def _label_in(fields: Mapping[str, Any]) -> Tensor | None:
    for name in _LABELS:
        if isinstance(fields.get(name), Tensor) and (f"{name}_mask" not in fields or fields[f"{name}_mask"].all()):
            return fields[name]
    return None


class Losses:
    """The trainer's `loss` for a mix: a loss, or a function from the model to a loss, under each dataset's name.

    It stands in for a plain dict, which the trainer takes only with a `DatasetDict`.
    """

    def __init__(self, losses: Mapping[str, Any]) -> None:
        if not isinstance(losses, Mapping) or not losses:
            raise SpecError(f"Losses takes a mapping from the mix's names to losses, not {show(losses)}.")
        self._losses = dict(losses)

    def __call__(self, model: torch.nn.Module) -> dict[str, Any]:
        """Return the dict. The trainer calls any loss that is no module, moves the result with `to`, and keeps it."""
        return _MovableLosses(
            {name: loss if isinstance(loss, torch.nn.Module) else loss(model) for name, loss in self._losses.items()}
        )


class _MovableLosses(dict[str, Any]):
    def to(self, device: torch.device) -> dict[str, Any]:
        return {name: loss.to(device) for name, loss in self.items()}
