"""The loader: plans each epoch, builds this rank's share of it and keeps count."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.errors import Error, SpecError, show
from plait._data.dataset import Dataset, Summary
from plait._data.mix import Mix
from plait._data.streaming import StreamingDataset
from plait._encoding.spec.batch import Batch
from plait._loading.loader.delivery import DeliveryOptions
from plait._loading.loader.fixed_steps import FixedSteps
from plait._loading.loader.source import LoaderOptions, Pass, plan_source
from plait._loading.loader.state import as_saved
from plait._loading.loader.whole_source import WholeSource
from plait._loading.loader.world import find_rank, process_group, rank_in_group
from plait._loading.planner import Settings

_MOVED_IN_A_LOOP = (
    "This loop cannot go on, since set_epoch, load_state_dict or another loop has moved the streaming loader, and its "
    "state would not count these batches. Lightning does that to a loader with no length: give it "
    "loader.for_steps(count)."
)


@suggests_options
class Loader:
    """Batches of a prepared dataset. Each is a pure function of the data, the spec, the seed, the epoch and its step.

        loader = plait.Loader(data, max_tokens=16_384)
        for epoch in range(3):
            for batch in loader:  # a finished pass moves the loader to the next epoch
                ...

    Args:
        data: A prepared dataset, or a mix. For a mix in separate batches, the next two may map its names to numbers.
        batch_size: Records in a batch, on each rank, or rows if a record has several. Give this or `max_tokens`.
        max_tokens: The most tokens in a batch, over all its streams.
        count: What `max_tokens` counts: "padded" tokens, or the "distinct" ones that `plait.compact` computes. Then
            a record's rows stay in one batch while they fit, and a prefix that they share counts once.
        together: Under `count="distinct"`, a kept column or a field. Records that agree in it stay together too.
        shuffle: If False, every epoch has the same order, which under `batch_size` is the source's.
        seed: Decides the order and the members drawn. It must be the same on all ranks.
        drop_last: Leave out batches short of `batch_size`, and a last step that has no batch for some rank.
        group_by_length: Choose records that fit together. The default is True under `max_tokens` alone.
        distinct: Keep records out of one batch if they share a query or a positive, or the fields named here.
        largest_first: Open each epoch with its largest batch, so that running out of memory happens at once.
        rank, world_size: By default from torch.distributed, or else from the variables RANK and WORLD_SIZE.
        group: In their place, the process group of the ranks that share the data.
        return_tensors: "pt" for torch tensors or "np" for NumPy arrays.
        prefetch: Batches that a thread keeps ready.
        num_workers: Processes that build the batches or, from streaming files, tokenize. `start_method` starts them.
        pin_memory: Put tensors in page-locked memory, if there is a GPU to copy them to.
    """

    batch_sampler = None  # Lightning asks for it wherever it finds a `sampler`

    _epoch: int
    _restored: object  # what a loaded state had delivered of this epoch: `set_epoch` goes back to there
    _start: object  # where the current pass began
    _pass: Pass[object] | None  # the current one, which has delivered `_taken` batches
    _taken: int

    def __init__(
        self,
        data: Dataset | StreamingDataset | Mix,
        *,
        batch_size: int | Mapping[str, int] | None = None,
        max_tokens: int | Mapping[str, int] | None = None,
        count: Literal["padded", "distinct"] = "padded",
        together: str | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        group_by_length: bool | None = None,
        distinct: bool | str | Sequence[str] = False,
        largest_first: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        return_tensors: Literal["pt", "np"] = "pt",
        prefetch: int = 0,
        num_workers: int = 0,
        start_method: Literal["fork", "spawn", "forkserver"] | None = None,
        pin_memory: bool = False,
    ) -> None:
        if (batch_size is None) == (max_tokens is None):
            raise SpecError(
                f"A loader needs exactly one of batch_size and max_tokens, not {show(batch_size)} and "
                f"{show(max_tokens)}. Pass batch_size to count records, or max_tokens to count padded tokens."
            )
        for name, value in {"seed": seed, "prefetch": prefetch, "num_workers": num_workers}.items():
            require_count(name, value, least=0)
        require_one_of("return_tensors", return_tensors, ("pt", "np"))
        require_one_of("start_method", start_method, (None, *multiprocessing.get_all_start_methods()))
        if pin_memory and return_tensors != "pt":
            raise SpecError('pin_memory needs torch tensors. Leave it out, or pass return_tensors="pt".')
        _check_counting(count, together, max_tokens, distinct)
        settings = Settings(
            batch_size=batch_size if isinstance(batch_size, int) else None,
            max_tokens=max_tokens if isinstance(max_tokens, int) else None,
            shuffle=bool(shuffle),
            seed=seed,
            drop_last=bool(drop_last),
            group_by_length=max_tokens is not None if group_by_length is None else bool(group_by_length),
            largest_first=bool(largest_first),
            count=count,
            together=together,
        )
        sizes = {"batch_size": batch_size} if max_tokens is None else {"max_tokens": max_tokens}
        if group is not None and not process_group():
            raise SpecError(f"group must be a process group of torch.distributed, which is not running: {show(group)}.")
        rank, world_size = find_rank(rank, world_size) if group is None else rank_in_group(rank, world_size, group)
        delivery = DeliveryOptions(return_tensors, prefetch, num_workers, start_method, pin_memory)
        options = LoaderOptions(settings, sizes, _field_names(distinct), rank, world_size, group, delivery)
        self._source = plan_source(data, options)
        self._lengths_given: set[int] = set()
        self._move_to(0, self._source.start(0))

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or that the next pass will be, from 0."""
        return self._epoch

    @property
    def summary(self) -> Summary:
        """What became of the records of all its datasets. If they stream, it counts those that were read so far."""
        return self._source.summary(self._position)

    @property
    def sampler(self) -> Loader:
        """The loader itself, for Lightning and other code that calls `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass start that epoch afresh. Choosing the current one keeps a restored position."""
        require_count("epoch", epoch, least=0)
        if epoch == self._epoch + 1:
            self._refuse_a_stale_length()
        if epoch == self._epoch:
            self._move_to(epoch, self._restored)
        else:
            self._start_epoch(epoch)

    def for_steps(self, count: int) -> FixedSteps:
        """Return an iterable with a length and a state, of the next `count` batches from as many epochs as it takes."""
        require_count("count", count)
        return FixedSteps(self, count)

    def state_dict(self) -> dict[str, Any]:
        """Return a small JSON object that counts the batches delivered. At one step, all ranks have the same."""
        return self._source.save(self._epoch, self._position)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, changed: bool = False) -> None:
        """Make the next pass the rest of the saved epoch, on any number of ranks and workers.

        Args:
            changed: Let a run that streams go on under another budget, other weights, or other datasets or shards.
        """
        with as_saved():
            self._move_to(*self._source.restore(state_dict, changed=changed))

    def __bool__(self) -> bool:
        return True  # or Python would ask for its length, which a streaming loader lacks

    def __len__(self) -> int:
        """Count the steps in the whole of the current epoch, which is the same on all ranks."""
        length = self._source.count_steps(self._epoch)
        self._lengths_given.add(length)
        return length

    def __iter__(self) -> Iterator[Batch]:
        """Go through the current epoch. If a shuffled loop was left after two or more batches, go on from there.

        A look at one batch, as with `next(iter(loader))`, uses none up.
        """
        if self._pass is not None and self._pass.steps_left == 0:
            self._start_epoch(self._epoch + 1)  # trainers stop at len(), and never see the pass end
        elif self._source.options.settings.shuffle and self._taken > 1:
            self._begin_pass(self._position)
        else:
            self._begin_pass(self._start)
        epoch = self._epoch
        this_pass = self._pass = self._source.begin_pass(epoch, self._start)
        with closing(this_pass.batches()) as batches:
            for batch in batches:
                if self._pass is this_pass:  # an older pass may go on, but no longer moves the loader
                    self._taken += 1
                batch.info.epoch = epoch
                yield batch
                if self._pass is not this_pass and this_pass.steps_left is None:
                    raise Error(_MOVED_IN_A_LOOP)
        if self._pass is this_pass:
            self._start_epoch(self._epoch + 1)

    def __repr__(self) -> str:
        options = self._source.options
        [(argument, size)] = options.sizes.items()
        return (
            f"<plait.Loader of {self._source.describe(self._epoch)}, {argument}={size}, "
            f"epoch {self._epoch}, rank {options.rank} of {options.world_size}>"
        )

    @property
    def _position(self) -> object:
        return self._start if self._pass is None else self._pass.position

    def _start_epoch(self, epoch: int) -> None:
        self._move_to(epoch, self._source.start(epoch, self._position))

    def _move_to(self, epoch: int, position: object) -> None:
        self._epoch, self._restored = epoch, position
        self._begin_pass(position)

    def _begin_pass(self, start: object) -> None:
        self._start, self._pass, self._taken = start, None, 0

    def _refuse_a_stale_length(self) -> None:
        """Refuse to leave an epoch that was stopped at the `len` of a shorter one, as Lightning does by default."""
        left = self._pass.steps_left if self._pass and self._taken else 0
        if not left:
            return
        length = self._source.count_steps(self._epoch)
        if length - left in self._lengths_given:
            raise Error(
                f"Epoch {self._epoch} has {length:,} batches, but the loop ended it after {length - left:,}, which was "
                "len(loader) in an earlier epoch, so records were lost. Epochs differ in length under max_tokens or "
                "distinct, and in a mix: read len(loader) for each. In Lightning, pass "
                "reload_dataloaders_every_n_epochs=1, and have train_dataloader make a loader and call its "
                "set_epoch(self.current_epoch). To end epochs early on purpose, make a new loader for each."
            )


def whole_source(loader: Loader, user: str) -> WholeSource:
    """Return a loader's source, for a `user` such as "collect", which needs all the records at hand."""
    if not isinstance(loader._source, WholeSource):
        raise Error(f"{user} needs all the records at hand. Prepare or load the data without streaming=True.")
    return loader._source


def _check_counting(count: str, together: str | None, max_tokens: object, distinct: object) -> None:
    require_one_of("count", count, ("padded", "distinct"))
    if count == "distinct" and max_tokens is None:
        raise SpecError('count="distinct" says what max_tokens counts. Pass max_tokens in place of batch_size.')
    if together is not None and count != "distinct":
        raise SpecError('together keeps records in one batch so that their tokens count once. Pass count="distinct".')
    if together is not None and distinct:
        raise SpecError("together keeps like records in one batch, and distinct= keeps them apart. Leave one out.")


def _field_names(distinct: bool | str | Sequence[str]) -> bool | list[str]:
    if isinstance(distinct, bool):
        return distinct
    names = [distinct] if isinstance(distinct, str) else distinct
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise SpecError(f"distinct must be True, False or names of fields, not {show(distinct)}.")
    return sorted(set(names)) or False
