"""What a report holds. `Report.to_dict()` gives these classes field for field, so their fields' names are public."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

RunKind = Literal["content", "template", "supervised", "placeholder", "selected", "cut", "padding", "ignored"]


@dataclass(frozen=True)
class Run:
    """Neighbouring tokens of one kind. Padding, placeholders and text far past a limit have a `count` but no text."""

    kind: RunKind
    count: int
    tokens: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Choice:
    """An allowed answer, and whether it is the row's right one."""

    text: str
    gold: bool


@dataclass(frozen=True)
class Line:
    """One row of a stream. In a group, `member` names the row, as in "negatives[3]", and `values` are the member's."""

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
class EntryView:
    """An array that a user's own field lays out. `values` are its first few, with NaN and infinity as text."""

    name: str
    dtype: str
    shape: list[int]
    values: list[object]


@dataclass(frozen=True)
class ImageView:
    """An image, with its upright size and its file's bytes.

    Attributes:
        path: None if the store holds the image itself.
        thumbnail, problem: A small JPEG in base64, or else why the image cannot be shown.
    """

    name: str
    width: int
    height: int
    file_size: int
    path: str | None
    thumbnail: str | None
    problem: str | None


@dataclass(frozen=True)
class RecordView:
    """One record. `lines` are the first rows of each stream, and `more` counts each stream's other rows.

    `images` are its first images, and `more_images` counts the others.
    """

    number: int
    lines: list[Line]
    more: dict[str, int]
    values: dict[str, object]
    entries: list[EntryView]
    images: list[ImageView]
    more_images: int
    problem: str | None


@dataclass(frozen=True)
class StreamView:
    """A stream of one batch, with the share of it that is `padding`. `lines` may be only its first rows."""

    name: str
    shape: list[int]
    rows: int
    padding: float
    lines: list[Line]


@dataclass(frozen=True)
class BatchView:
    """One batch. As in a `RecordView`, `problem` is the error that keeps it from being built, if there is one."""

    records: list[int]
    streams: list[StreamView]
    entries: list[EntryView]
    problem: str | None


@dataclass(frozen=True)
class Distribution:
    """Quantiles and a histogram: `counts[i]` numbers are at least `edges[i]` and under `edges[i + 1]`."""

    least: float
    median: float
    p95: float
    most: float
    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class Count:
    """Something that happens in `count` out `of` some rows or records, and the first few records that show it."""

    count: int
    of: int
    records: list[int]


@dataclass(frozen=True)
class StreamStats:
    """The figures of a stream over the whole dataset.

    Attributes:
        lengths: The rows' lengths before the cut.
        blank: The rows that have no text of their record, other than an answer.
        answers: How many rows have each choice as their answer.
        supervised_tokens, unsupervised: The labels, and the rows that have none. Both are None without labels.
        custom: Whether this is an entry of a user's own field, of which only the `lengths` are known.
    """

    name: str
    limit: int | None
    lengths: Distribution | None
    tokens: int
    cut_tokens: int
    cut: Count
    blank: Count
    answers: dict[str, int] = field(default_factory=dict)
    supervised_tokens: int | None = None
    unsupervised: Count | None = None
    unknown_tokens: int = 0
    custom: bool = False


@dataclass(frozen=True)
class GroupStats:
    """How many members one `Take` can choose from, and the records that are `short` of the number that it `takes`."""

    name: str
    takes: int | None
    sizes: Distribution | None
    short: Count


@dataclass(frozen=True)
class ValueStats:
    """The numbers of a value. In a group with several Takes, each `take` has figures of its own."""

    name: str
    take: str | None
    values: Distribution | None
    missing: Count


@dataclass(frozen=True)
class ClassCounts:
    """How often each class of a field occurs, in the order of the classes' numbers. `take` is as for a value."""

    name: str
    take: str | None
    counts: dict[str, int]


@dataclass(frozen=True)
class Duplicates:
    """Records that repeat an earlier record, whole or in the stream `name`, or have a member twice in group `name`."""

    kind: Literal["record", "stream", "member"]
    name: str | None
    found: Count


@dataclass(frozen=True)
class Skips:
    """The records that were skipped for one reason, with the first few messages."""

    reason: str
    count: int
    messages: list[str]


@dataclass(frozen=True)
class NoteCount:
    """A note and the records that have it. A note with a `cure` is a finding too, and the others are only listed."""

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
    """A stream's tokens, summed over some shuffled batches.

    Attributes:
        cells, tokens: Their number with the padding, and without it.
        distinct: How many are left if the tokens that rows share count once. Dropout rules such sharing out.
        labelled: How many are labels, or None if the stream has no labels.
    """

    name: str
    cells: int
    tokens: int
    distinct: int
    labelled: int | None


@dataclass(frozen=True)
class Contents:
    """A dataset's report. Counts of records, notes and duplicates are exact. The rest is from `measured` records."""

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
    """A mix's report. The last of the `epochs` stands for all later epochs."""

    separate: bool
    epochs: list[EpochShares]
    datasets: dict[str, Contents]

    @property
    def source(self) -> str:
        return "a mix"
