"""What a report holds. Its JSON form is these classes, field for field."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from plait._core.ragged import Array

RunKind = Literal["content", "template", "supervised", "placeholder", "selected", "cut", "padding"]
_BINS = 32


@dataclass(frozen=True)
class Run:
    """Neighbouring tokens of one kind. Padding, placeholders and text far past a limit have a `count` but no text."""

    kind: RunKind
    count: int
    tokens: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Choice:
    text: str
    gold: bool


@dataclass(frozen=True)
class Line:
    """One row of a stream. In a group, `member` is its place, as in "negatives[3]", and `values` are its own."""

    record: int
    stream: str
    member: str | None
    runs: list[Run]
    values: dict[str, object] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)

    @property
    def length(self) -> int:
        return sum(run.count for run in self.runs if run.kind not in ("cut", "padding"))


@dataclass(frozen=True)
class RecordView:
    """`lines` are the first rows of each stream, and `more` counts the rest."""

    number: int
    lines: list[Line]
    more: dict[str, int]
    values: dict[str, object]


@dataclass(frozen=True)
class StreamView:
    """A stream of one batch. `lines` may be only its first rows."""

    name: str
    shape: list[int]
    rows: int
    padding: float
    lines: list[Line]


@dataclass(frozen=True)
class BatchView:
    records: list[int]
    streams: list[StreamView]


@dataclass(frozen=True)
class Distribution:
    """`counts[i]` numbers are at least `edges[i]` and under `edges[i + 1]`."""

    least: float
    median: float
    p95: float
    most: float
    edges: list[float]
    counts: list[int]

    @classmethod
    def of(cls, numbers: Array, limit: int | None = None) -> Distribution | None:
        """Whole numbers get whole bins, one of which ends at `limit`. The last bin also holds any far outliers."""
        numbers = numbers[np.isfinite(numbers)]
        if not len(numbers):
            return None
        least, median, p95, most = np.quantile(numbers.astype(np.float64), [0, 0.5, 0.95, 1], method="lower").tolist()
        if numbers.dtype.kind == "f":
            margin = 0 if least < most else max(abs(least), 1) / 2
            edges = np.linspace(least - margin, most + margin, _BINS + 1)
        else:
            least, median, p95, most = int(least), int(median), int(p95), int(most)
            edges = _whole_edges(min(least, 0), min(most, max(3 * p95, limit or 0, _BINS) * 5 // 4), limit)
        counts = np.histogram(np.minimum(numbers.astype(np.float64), edges[-1]), edges)[0]
        return cls(least, median, p95, most, edges.tolist(), counts.tolist())


def _whole_edges(low: int, high: int, limit: int | None) -> Array:
    if limit is not None and limit <= 4 * high:  # a limit further out would squeeze the data into one bar
        high = max(high, limit)
    step = max(-(-(high + 1 - low) // _BINS), 1)
    start = low if limit is None else low - (low - limit - 1) % step
    return np.arange(start, high + step + 1, step, dtype=np.int64 if high < 2**62 else np.float64)


@dataclass(frozen=True)
class Count:
    """How often something happens, and the first few records in which it does."""

    count: int
    of: int
    records: list[int]


@dataclass(frozen=True)
class StreamStats:
    """`lengths` are from before the cut. A `blank` row has no text of its record, an answer aside.

    `answers` counts the rows of each choice. The last two are None for a stream without labels.
    """

    name: str
    limit: int | None
    lengths: Distribution | None
    tokens: int
    cut_tokens: int
    cut: Count
    blank: Count
    answers: dict[str, int]
    supervised_tokens: int | None
    unsupervised: Count | None
    unknown_tokens: int = 0


@dataclass(frozen=True)
class GroupStats:
    """The members that one `Take` can choose from, and the records that have fewer than it `takes`."""

    name: str
    takes: int | None
    sizes: Distribution | None
    short: Count


@dataclass(frozen=True)
class ValueStats:
    name: str
    values: Distribution | None
    missing: Count


@dataclass(frozen=True)
class ClassCounts:
    """How often each class of the field `name` occurs, in the order of their numbers."""

    name: str
    counts: dict[str, int]


@dataclass(frozen=True)
class Duplicates:
    """Records that repeat an earlier one, whole or in the stream `name`, or that have a member of that group twice."""

    kind: Literal["record", "stream", "member"]
    name: str | None
    found: Count


@dataclass(frozen=True)
class Skips:
    reason: str
    count: int
    messages: list[str]


@dataclass(frozen=True)
class NoteCount:
    """What plait went on past. One with no `cure` is only listed."""

    kind: str
    cure: str
    in_summary: bool
    count: int
    records: list[int]


@dataclass(frozen=True)
class Batching:
    """One way to batch, and the share of the computed tokens that would be padding."""

    way: str
    setting: str
    padding: float
    recommended: bool


@dataclass(frozen=True)
class Work:
    """A stream in some shuffled batches. `cells` count padding too, and `labelled` is None where it has no labels."""

    name: str
    cells: int
    tokens: int
    distinct: int
    labelled: int | None


@dataclass(frozen=True)
class Contents:
    """The counts of kept, cut and skipped are exact. All else is from `measured` records, which may be a sample."""

    source: str
    verified: bool
    kept: int
    cut: int
    skipped: int
    dropped: int
    measured: int
    findings: list[str]
    skips: list[Skips]
    notes: list[NoteCount]
    streams: list[StreamStats]
    groups: list[GroupStats]
    values: list[ValueStats]
    classes: list[ClassCounts]
    duplicates: list[Duplicates]
    batching: list[Batching]
    advice: str
    work: list[Work]
    work_advice: list[str]
    records: list[RecordView]
    batch: BatchView | None


@dataclass(frozen=True)
class DatasetShare:
    """What one dataset gives to an epoch, in which each of its records comes `times` times on average."""

    name: str
    records: int
    tokens: int
    times: float


@dataclass(frozen=True)
class EpochShares:
    epoch: int
    datasets: list[DatasetShare]


@dataclass(frozen=True)
class MixContents:
    """The last of the `epochs` stands for all later ones."""

    separate: bool
    epochs: list[EpochShares]
    datasets: dict[str, Contents]
