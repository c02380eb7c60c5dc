"""The loader: plans each epoch, builds this rank's share of it and keeps count."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

from plait._core.errors import SpecError, require_count, require_one_of, show
from plait._core.options import suggests_options
from plait._dataset import Dataset, records_of
from plait._loader.delivery import Delivery
from plait._loader.plans import Plans
from plait._loader.schedule import Schedule
from plait._loader.state import read_state, write_state
from plait._loader.world import find_rank
from plait._plan import Settings
from plait._spec.batch import Batch


@suggests_options
class Loader:
    """Batches of a prepared dataset. Each is a pure function of the data, the spec, the seed, the epoch and its place.

        loader = plait.Loader(data, max_tokens=16_384)
        for epoch in range(3):
            for batch in loader:  # a finished pass moves the loader to the next epoch
                ...

    Args:
        batch_size: Records in a batch, on each rank. Give this or `max_tokens`.
        max_tokens: The most tokens in a batch, over all its streams and with their padding.
        shuffle: If False, every epoch has the same order, which under `batch_size` is the source's.
        seed: Decides the order and the members drawn. It must be the same on all ranks.
        drop_last: Leave out batches short of `batch_size`, and a last step that has no batch for some rank.
        group_by_length: Choose records that fit together. The default is True under `max_tokens` alone.
        distinct: Keep records out of one batch if they share a query or a positive, or the fields named here.
        largest_first: Open each epoch with its largest batch, so that running out of memory happens at once.
        rank, world_size: By default from torch.distributed, or else from the variables RANK and WORLD_SIZE.
        return_tensors: "pt" for torch tensors or "np" for NumPy arrays.
        prefetch: Batches that a thread keeps ready.
        num_workers: Processes that build the batches, started by multiprocessing's `start_method`.
        pin_memory: Put tensors in page-locked memory, if there is a GPU to copy them to.
    """

    _epoch: int
    _restored: int  # records of this epoch that were delivered before a state was loaded: every pass starts there
    _delivered: int
    _exhausted: bool
    _current_pass: object

    def __init__(
        self,
        data: Dataset,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        group_by_length: bool | None = None,
        distinct: bool | str | Sequence[str] = False,
        largest_first: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        return_tensors: Literal["pt", "np"] = "pt",
        prefetch: int = 0,
        num_workers: int = 0,
        start_method: Literal["fork", "spawn", "forkserver"] | None = None,
        pin_memory: bool = False,
    ) -> None:
        records = records_of(data)
        if (batch_size is None) == (max_tokens is None):
            raise SpecError(
                f"A loader needs exactly one of batch_size and max_tokens, not {show(batch_size)} and "
                f"{show(max_tokens)}. Pass batch_size to count records, or max_tokens to count padded tokens."
            )
        require_count("batch_size", batch_size, optional=True)
        require_count("max_tokens", max_tokens, optional=True)
        for name, value in {"seed": seed, "prefetch": prefetch, "num_workers": num_workers}.items():
            require_count(name, value, least=0)
        require_one_of("return_tensors", return_tensors, ("pt", "np"))
        require_one_of("start_method", start_method, (None, *multiprocessing.get_all_start_methods()))
        if pin_memory and return_tensors != "pt":
            raise SpecError('pin_memory needs torch tensors. Leave it out, or pass return_tensors="pt".')
        settings = Settings(
            batch_size=batch_size,
            max_tokens=max_tokens,
            shuffle=bool(shuffle),
            seed=seed,
            drop_last=bool(drop_last),
            group_by_length=max_tokens is not None if group_by_length is None else bool(group_by_length),
            largest_first=bool(largest_first),
        )
        ranks = find_rank(rank, world_size)
        delivery = Delivery(records, seed, return_tensors, prefetch, num_workers, start_method, pin_memory)
        self._schedule = Schedule(Plans(records, settings, distinct), delivery, *ranks)
        self._move_to(0, 0)

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or that the next pass will be, from 0."""
        return self._epoch

    @property
    def sampler(self) -> Loader:
        """The loader itself, for Lightning and other code that calls `loader.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Choosing the current one keeps a restored position."""
        require_count("epoch", epoch, least=0)
        self._move_to(epoch, self._restored if epoch == self._epoch else 0)

    def state_dict(self) -> dict[str, Any]:
        """A small JSON object that counts the batches delivered. At the same step, all ranks have the same one."""
        return write_state(self._schedule.plans, self._epoch, self._delivered)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass the rest of the saved epoch, on any number of ranks and workers."""
        plans, epoch, delivered = read_state(state_dict, self._schedule.plans)
        self._schedule = replace(self._schedule, plans=plans)
        self._move_to(epoch, delivered)

    def __len__(self) -> int:
        """The steps in the whole of the current epoch, which all ranks share."""
        return self._schedule.steps(self._epoch)

    def __iter__(self) -> Iterator[Batch]:
        """A pass over the current epoch, from its start or from a restored position."""
        # Trainers stop at len(), without asking for the batch that would have ended the pass.
        self.set_epoch(self._epoch + self._exhausted)
        this_pass = self._current_pass
        share = self._schedule.share(self._epoch, self._restored)
        positions = share.delivered.tolist()
        with closing(self._schedule.delivery.batches(share, self._epoch)) as batches:
            for batch, delivered in zip(batches, positions, strict=True):
                if self._current_pass is this_pass:
                    self._delivered, self._exhausted = delivered, delivered == positions[-1]
                yield batch
        if self._current_pass is this_pass:
            self._move_to(self._epoch + 1, 0)

    def __repr__(self) -> str:
        schedule, settings = self._schedule, self._schedule.plans.settings
        size = f"batch_size={settings.batch_size}" if settings.batch_size else f"max_tokens={settings.max_tokens}"
        return (
            f"<plait.Loader of {len(schedule.plans.records.usable):,} records, {size}, "
            f"epoch {self._epoch}, rank {schedule.rank} of {schedule.world_size}>"
        )

    def _move_to(self, epoch: int, delivered: int) -> None:
        self._epoch, self._restored, self._delivered, self._exhausted = epoch, delivered, delivered, False
        self._current_pass = object()  # an older pass may go on, but no longer moves the loader


def schedule_of(loader: Loader) -> Schedule:
    return loader._schedule  # noqa: SLF001


def steps_left(loader: Loader) -> int:
    """Those of its next pass."""
    return len(schedule_of(loader).share(loader.epoch, loader._restored).delivered)  # noqa: SLF001
