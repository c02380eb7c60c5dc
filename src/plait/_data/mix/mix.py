"""`mix`, and what it returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.errors import SpecError, show
from plait._data.dataset import Dataset, RecordSet, require_dataset
from plait._data.dataset.concatenation import why_unlike, why_unlike_makeups
from plait._data.mix.cycle import count_tokens
from plait._data.mix.mixture import Mixture
from plait._data.mix.quotas import Quotas, apportion, is_by_step, read_schedule, read_weights, tempered
from plait._data.streaming.dataset import NoLength, StreamingDataset
from plait._data.streaming.mixture import StreamingMixture
from plait._encoding.fields.labels.classes import class_name
from plait._encoding.spec import Spec
from plait._encoding.spec.classes import classes_held


class Mix:
    """Datasets and their proportions, for a `Loader`, a trainer or `inspect`. It comes from `mix`."""

    def __init__(self, mixture: Mixture) -> None:
        self._records = mixture

    @property
    def datasets(self) -> dict[str, Dataset]:
        return dict(zip(self._records.names, map(Dataset, self._records.datasets), strict=True))

    @property
    def separate(self) -> bool:
        """Whether each batch comes from one dataset."""
        return self._records.separate

    def __len__(self) -> int:
        """The records in the first epoch. Where weights count tokens, it is that of seed 0."""
        mixture = self._records
        cycles = mixture.cycles(seed=0, shuffle=True)
        return sum(len(cycle.positions(mixture.quotas, number, 0)) for number, cycle in enumerate(cycles))

    def __repr__(self) -> str:
        quotas, batches = self._records.quotas, "separate" if self.separate else "shared"
        size = f"{sum(quotas.amounts[0]):,} {quotas.unit} an epoch"
        return f"<plait.Mix of {show(self._records.names)}, {size}, in {batches} batches>"


class StreamingMix(Mix):
    """A mix of streaming datasets."""

    _records: StreamingMixture  # type: ignore[assignment]

    def __init__(self, mixture: StreamingMixture) -> None:
        self._records = mixture

    @property
    def datasets(self) -> dict[str, Any]:
        return dict(zip(self._records.names, map(StreamingDataset, self._records.datasets), strict=True))

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        raise NoLength("A mix of streaming datasets does not know how many records it has. Count the steps instead.")

    def __repr__(self) -> str:
        batches = "separate" if self.separate else "shared"
        return f"<plait.Mix of {show(self._records.names)}, streaming, in {batches} batches>"


@suggests_options
def mix(
    datasets: Mapping[str, Dataset] | Mapping[str, StreamingDataset],
    *,
    weights: Mapping[str, float] | Sequence[Mapping[str, float]] | Mapping[int, Mapping[str, float]] | None = None,
    temperature: float | None = None,
    by: Literal["records", "tokens"] = "records",
    size: int | None = None,
    separate: bool | None = None,
) -> Mix:
    """Mix several datasets in one run. Without `weights`, `temperature` or `size`, every record comes once.

        data = plait.mix({"chat": chats, "code": code}, weights={"chat": 3, "code": 1}, by="tokens")

    A small dataset repeats evenly, with its members drawn afresh. A large one goes on in the next epoch.

    Args:
        weights: Each dataset's share of an epoch. A list has a mapping for each epoch, and its last holds from then on.
            For streaming datasets they may also change at a step, as in `{0: first, 20_000: later}`.
        temperature: In place of weights, each dataset's size to the power of 1 / temperature.
        by: What weights and sizes count. Tokens are those of all streams, without padding.
        size: An epoch's length, by default the datasets' total. Streaming datasets with weights have none, so their
            epoch lasts until each has been through once.
        separate: Whether each batch comes from one dataset. By default it does only if their specs are unlike.
    """
    if not isinstance(datasets, Mapping) or not datasets or not all(isinstance(name, str) for name in datasets):
        raise SpecError(f"mix takes prepared datasets by name, as in mix({{'a': a, 'b': b}}), not {show(datasets)}.")
    require_one_of("by", by, ("records", "tokens"))
    require_one_of("separate", separate, (None, True, False))
    require_count("size", size, optional=True)
    if weights is not None and temperature is not None:
        raise SpecError("weights and temperature both set the proportions. Leave one out.")
    if any(isinstance(data, StreamingDataset) for data in datasets.values()):
        return _streaming_mix(datasets, weights, temperature, by, size, separate)
    if is_by_step(weights):
        raise SpecError("Weights change at a step only for streaming datasets. Give a list, with those of each epoch.")

    named = {name: require_dataset(data, f"The mix's {show(name)}")._records for name, data in datasets.items()}
    unlike = None if separate else why_unlike({show(name): records for name, records in named.items()})
    separate = _are_separate({name: records.spec for name, records in named.items()}, separate, unlike)
    sizes = [_size(name, records, by) for name, records in named.items()]
    if weights is None and temperature is None and size is None:
        quotas = Quotas("records", [[len(records.row_records) for records in named.values()]])
    else:
        if weights is not None:
            epochs: Sequence[Sequence[float]] = read_weights(weights, list(named))
        else:
            epochs = [sizes if temperature is None else tempered(sizes, temperature)]
        quotas = Quotas(by, [apportion(each, size or sum(sizes)) for each in epochs])
        _require_shares(list(named), epochs, quotas)
    return Mix(Mixture(named, by, quotas, separate))


def _streaming_mix(
    datasets: Mapping[str, Any], weights: Any, temperature: object, by: str, size: int | None, separate: bool | None
) -> Mix:
    if whole := [name for name, data in datasets.items() if not isinstance(data, StreamingDataset)]:
        raise SpecError(
            f"Either all datasets of a mix stream or none does, and {show(whole)} do not. Open a prepared one with "
            "load(data.path, streaming=True), and a view after save(path)."
        )
    if temperature is not None or (size and weights is None):
        given = "temperature" if temperature is not None else "size without weights"
        raise SpecError(f"{given} needs the datasets' sizes, which streaming ones do not know. Give weights.")
    named = {name: data._shards for name, data in datasets.items()}
    unlike = None if separate else why_unlike_makeups({show(name): shards.makeup for name, shards in named.items()})
    separate = _are_separate({name: shards.spec for name, shards in named.items()}, separate, unlike)
    schedule = None if weights is None else read_schedule(weights, list(named))
    return StreamingMix(StreamingMixture(named, weights=schedule, by=by, size=size, separate=separate))


def _are_separate(specs: Mapping[str, Spec], separate: bool | None, unlike: str | None) -> bool:
    """Decide whether the datasets get separate batches. `unlike` is what keeps them from sharing one, if anything."""
    if unlike and separate is not None:
        raise SpecError(f"{unlike}, or leave separate out: they cannot share a batch.")
    if unlike:  # which `separate=True` would have ruled out
        _require_like_classes(specs)
    return bool(separate or unlike)


def _size(name: str, records: RecordSet, by: str) -> int:
    rows = len(records.row_records)
    size = rows if by == "records" else int(count_tokens(records, np.arange(rows), 0, 0).sum())
    if not size:
        raise SpecError(f"The dataset {show(name)} has no {by}. Leave it out of the mix.")
    return size


def _require_like_classes(specs: Mapping[str, Spec]) -> None:
    """Refuse a class with two numbers. One list of classes may go on where another ends."""
    held = {name: classes_held(spec.fields) for name, spec in specs.items()}
    for one, other in combinations(held, 2):
        for field in sorted(held[one].keys() & held[other].keys()):
            first, second = held[one][field][0], held[other][field][0]
            if any(class_name(a) != class_name(b) for a, b in zip(first, second, strict=False)):
                raise SpecError(
                    f"Datasets {show(one)} and {show(other)} number the classes of {field!r} differently: "
                    f"{show(first)} and {show(second)}. If one head learns them all, prepare both with the same "
                    "classes=. If each has its own head, pass separate=True."
                )


def _require_shares(names: Sequence[str], epochs: Sequence[Sequence[float]], quotas: Quotas) -> None:
    absent = {
        name: None
        for weights, amounts in zip(epochs, quotas.amounts, strict=True)
        for name, weight, amount in zip(names, weights, amounts, strict=True)
        if weight and not amount
    }
    if absent:
        raise SpecError(
            f"The share of {show(list(absent))} rounds to no {quotas.unit} at all. Raise its weight, or size. "
            "To leave it out, give it the weight 0."
        )
