"""Train a sentence-transformers model on a prepared dataset, with that library's own trainer and losses.

args = SentenceTransformerTrainingArguments("out", batch_sampler=partial(Sampler, distinct=True))
trainer = SentenceTransformerTrainer(
    skip_padding(model), args, train_dataset=Records(data), data_collator=Collator(), loss=loss
)
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from plait import ops
from plait._core.errors import Error, SpecError, require_count, show
from plait._core.ragged import Ragged
from plait._dataset import Dataset, records_of
from plait._loader import Loader
from plait._loader.delivery import Delivery
from plait._loader.loader import schedule_of
from plait._plan import split_batches
from plait._spec.batch import Batch

__all__ = ["Collator", "Records", "Sampler", "skip_padding"]

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Key = tuple[int, int, int]  # seed, epoch, index: a DataLoader's worker learns nothing but what comes with the index
_ALL = slice(None)
_LABELS = ("label", "labels", "score", "scores")


class Records(datasets.Dataset):  # type: ignore[misc]
    """A prepared dataset in the type that the trainer insists on. It is read through `Sampler` and `Collator`."""

    def __init__(self, data: Dataset) -> None:
        records = records_of(data)
        fingerprint = "".join(records.fingerprints.values())[:64]
        super().__init__(pa.table({"record": records.row_records}), fingerprint=fingerprint)
        self._prepared, self._epoch = data, 0

    def set_epoch(self, epoch: int) -> None:
        """The epoch is kept here, as on resuming with several ranks accelerate tells the dataset, not the sampler."""
        self._epoch = epoch

    def __getitems__(self, keys: Sequence[_Key]) -> Batch:
        if not isinstance(keys[0], tuple):
            raise Error(
                "Records are read through plait's Sampler. Pass batch_sampler=Sampler in the training arguments."
            )
        seed, epoch, _ = keys[0]
        return next(
            Delivery(records_of(self._prepared), seed).build(Ragged.from_lists([[key[2] for key in keys]]), epoch)
        )


class Sampler:
    """The training arguments' `batch_sampler`. Bind options of `plait.Loader` to it with `functools.partial`.

    The trainer reads the number of batches once, but under `max_tokens` or `distinct` it varies. Then pass the run's
    `epochs`: all of them get as many batches as the longest, by splitting a few, or under `drop_last` as the shortest.
    """

    batch_size = None  # or accelerate would hold back every short batch

    def __init__(
        self,
        dataset: Records,
        *,
        batch_size: int,
        epochs: int | None = None,
        valid_label_columns: object = None,
        generator: object = None,
        **options: Any,
    ) -> None:
        if not isinstance(dataset, Records):
            raise SpecError(
                f"Sampler reads a prepared dataset, not {show(dataset)}. Pass Records(data) to the trainer."
            )
        size = batch_size if options.get("max_tokens") is None else None
        loader = Loader(dataset._prepared, batch_size=size, world_size=1, **options)  # noqa: SLF001
        self._plans = schedule_of(loader).plans  # of one rank, since accelerate shards
        if epochs is None and (size is None or self._plans.distinct):
            raise SpecError("With max_tokens or distinct, epochs differ in length. Pass Sampler the run's epochs=.")
        require_count("epochs", epochs, optional=True)
        self._records, self.drop_last = dataset, self._plans.settings.drop_last
        self._count = (min if self.drop_last else max)(map(self._plans.count, range(epochs or 1)))

    def set_epoch(self, epoch: int) -> None:
        self._records.set_epoch(epoch)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[_Key]]:
        seed, epoch = self._plans.settings.seed, self._records._epoch  # noqa: SLF001
        plan = self._plans.of(epoch)
        if len(plan) < self._count:
            plan = Ragged(plan.values, np.append(0, split_batches(plan.offsets, self._count)))
        elif len(plan) > self._count and not self.drop_last:
            raise Error(f"Epoch {epoch} has {len(plan)} batches, and the trainer expects {self._count}. Raise epochs=.")
        for number in range(self._count):
            yield [(seed, epoch, index) for index in plan[number].tolist()]


class Collator:
    """The trainer's `data_collator`. Each stream is a column, in the spec's order, and a group is one for each member.

    So `recipes.retrieval` gives anchor, positive and negatives. The label is a value named label(s) or score(s), of
    shape [records, members] if it is a group's, and is left out of a batch in which any is missing.
    """

    def __init__(self) -> None:
        self.valid_label_columns = list(_LABELS)

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        columns, label = [_rows(batch.main)] if "input_ids" in batch else [], _label(batch)
        for name, field in batch.items():
            if isinstance(field, Mapping) and "owner" in field:
                size = _group_size(name, field["sizes"])
                streams = [value for value in field.values() if isinstance(value, Mapping) and "input_ids" in value]
                columns += [_rows(each, slice(member, None, size)) for member in range(size) for each in streams]
                if label is None and (scores := _label(field)) is not None:
                    label = scores.unflatten(0, (-1, size))
            elif isinstance(field, Mapping) and "input_ids" in field:
                columns.append(_rows(field))
        # The trainer groups keys by prefix, so the fields' own names would not do: "doc" is a prefix of "doc_neg".
        flat = {f"text{number}_{key}": value for number, each in enumerate(columns) for key, value in each.items()}
        return flat if label is None else {**flat, "label": label}


def skip_padding(model: _Model, *, parts: int | None = None) -> _Model:
    """Make a SentenceTransformer run each input through `ops.apply`: the same embeddings, from far less padding.

    The model is changed in place and returned. That works with any loss and any data, and is not saved with the model.
    """
    require_count("parts", parts, optional=True)
    model.forward = partial(_forward_in_parts, model.forward, parts)
    return model


def _forward_in_parts(forward: Callable[..., Any], parts: int | None, features: Any, **options: Any) -> Any:
    mask = features.get("attention_mask")
    tensors = {key: value for key, value in features.items() if isinstance(value, Tensor) and value.ndim > 1}
    if mask is None or mask.ndim != 2 or any(value.shape[:2] != mask.shape for value in tensors.values()):
        return forward(features, **options)  # not padded text

    def embed(**part: Tensor) -> dict[str, Tensor]:
        outputs = forward({**features, **part}, **options)
        return {key: value for key, value in outputs.items() if key not in features and isinstance(value, Tensor)}

    return {**features, **ops.apply(embed, tensors, parts=parts)}


def _rows(stream: Mapping[str, Tensor], rows: slice = _ALL) -> dict[str, Tensor]:
    """Some rows of a stream, without the columns that are padding in all of them."""
    if "cu_seq_lens_q" in stream:
        raise SpecError('sentence-transformers pools over padded rows. Use layout="padded", and skip_padding(model).')
    used = stream["attention_mask"][rows].any(0)
    return {key: value[rows][:, used] for key, value in stream.items() if key != "labels"}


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
