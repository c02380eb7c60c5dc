"""One update's records, in memory, as this rank's batches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from plait._core.arguments import require_count, require_one_of
from plait._core.errors import Error, SpecError, show
from plait._core.hashing import array_fingerprint
from plait._core.ragged import Ragged
from plait._encoding.spec import Batch, Spec
from plait._encoding.spec.batch import as_tensors
from plait._encoding.spec.collating import encode_in_memory
from plait._encoding.spec.rows import footprints
from plait._encoding.spec.sharing import distinct_footprint, require_free_shapes
from plait._encoding.spec.targets import count_targets
from plait._input.reading import Source
from plait._loading.loader.same_records import require_same_updates
from plait._loading.loader.world import find_rank, from_each_rank, process_group, rank_in_group
from plait._loading.planner import Settings, check_limits, count_steps
from plait._loading.planner.cost import in_several_rows
from plait._loading.planner.update import DistinctPlanner, PackedRowsPlanner, PaddedPlanner, UpdatePlanner


def micro_batches(
    records: Iterable[Mapping[str, Any]] | Source,
    spec: Spec,
    *,
    max_tokens: int,
    rank: int | None = None,
    world_size: int | None = None,
    own: bool = False,
    count: Literal["distinct", "padded"] = "distinct",
    group: Any = None,
    epoch: int | None = None,
    seed: int = 0,
    tables: Mapping[str, Any] | None = None,
    return_tensors: Literal["pt", "np"] = "pt",
) -> list[Batch]:
    """Divide one update's records into batches of even cost, and return this rank's. All ranks get as many.

        for batch in plait.micro_batches(rollouts, spec, max_tokens=16_384):
            loss = -(batch["advantage"] * ops.label_log_probs(model, batch.main)).sum()
            (loss * world_size / batch.info.targets).backward()  # DDP takes the mean over the ranks

    Every row is in exactly one batch. `info.records` has its record's place in `records`, and `info.targets` counts
    the labels of the whole update. A rank with too few rows gets fillers, which have no labels.

    Args:
        max_tokens: The most tokens in a batch. A row that alone is over it is an error.
        rank, world_size: By default from torch.distributed, or else from the variables RANK and WORLD_SIZE.
        own: By default every rank is given the same records, and takes its share. With True each is given only its
            own and keeps them, and all ranks must make this call together.
        count: Whether the budget counts the "distinct" tokens that `plait.compact` computes, or "padded" ones.
        group: The process group of the ranks that share the update, if that is not the default one.
        epoch, seed, tables, return_tensors: As for `Spec.collate`.
    """
    if not isinstance(spec, Spec):
        raise SpecError(f"spec must be a plait.Spec, not {show(spec)}.")
    require_count("max_tokens", max_tokens)
    require_one_of("count", count, ("distinct", "padded"))
    require_one_of("return_tensors", return_tensors, ("pt", "np"))
    is_rank_given = rank is not None
    rank, world_size = _find_rank(rank, world_size, group, own=own)
    settings = Settings(max_tokens=max_tokens, count=count, seed=int(seed))

    def make_update() -> _Update:
        return _Update(records, spec, settings, epoch, tables or {})

    if own and world_size > 1:
        batches, targets = _own_share(make_update, rank, group)
    else:
        update = make_update()
        if world_size > 1 and not is_rank_given and (distributed := process_group()):
            require_same_updates(distributed, group, update.digest)
        steps = count_steps(update.fewest_batches, world_size, drop_last=False)
        batches, targets = update.share(steps, rank, world_size), update.targets
    for batch in batches:
        batch.info.targets = targets
    return list(map(as_tensors, batches)) if return_tensors == "pt" else batches


class _Update:
    """Some records, encoded and ready to be planned. Its batches hold NumPy arrays."""

    def __init__(
        self,
        records: Iterable[Any] | Source,
        spec: Spec,
        settings: Settings,
        epoch: int | None,
        tables: Mapping[str, Any],
    ) -> None:
        self._encoded = encode_in_memory(spec._compiled, records, epoch, tables)
        self._draws: dict[str, Any] = {"epoch": int(epoch or 0), "seed": settings.seed}
        self._planner = self._make_planner(settings) if len(self._encoded.rows) else None
        self.fewest_batches = self._planner.fewest_batches() if self._planner else 0

    def _make_planner(self, settings: Settings) -> UpdatePlanner:
        compiled, arrays, rows = self._encoded
        max_tokens = settings.max_tokens or 0
        if not footprints(compiled, arrays, rows[:1], **self._draws):
            raise SpecError("The spec has no stream, so there are no tokens to count. Use spec.collate.")
        if settings.count == "padded":
            padded = footprints(compiled, arrays, rows, **self._draws)
            check_limits(padded, rows.records, settings, "others")
            return (PackedRowsPlanner if in_several_rows(padded) else PaddedPlanner)(padded, max_tokens)
        require_free_shapes(compiled)
        distinct = distinct_footprint(compiled, arrays, rows, **self._draws)
        check_limits(distinct.as_packed(), rows.records, settings, "others")
        return DistinctPlanner(distinct, max_tokens)

    @property
    def digest(self) -> str:
        """A hash of the tokens. It leaves out the values, which ranks may have rounded differently."""
        compiled, arrays, rows = self._encoded
        names = [name for node in compiled.all_streams.values() for name in (node.names.ids, node.names.offsets)]
        return array_fingerprint(rows.records, *(arrays[name] for name in names))

    @property
    def targets(self) -> int:
        return count_targets(self._encoded, **self._draws)

    def share(self, steps: int, rank: int, world_size: int) -> list[Batch]:
        """Plan so many steps for all ranks, and return one rank's batches."""
        if self._planner is None:
            return []
        plan = self._planner.plan(steps * world_size)
        # Ranks take turns back and forth, so that none gets the costliest batch of every step.
        turns = np.arange(steps) * world_size + np.where(np.arange(steps) % 2, world_size - 1 - rank, rank)
        batches = self._lay_out(plan.take(turns[turns < len(plan)]), filler=False)
        return batches + [self.filler() for _ in range(steps - len(batches))]

    def filler(self) -> Batch:
        assert self._planner is not None
        return self._lay_out(Ragged.from_lengths(np.array([self._planner.cheapest_row]), [1]), filler=True)[0]

    def _lay_out(self, plan: Ragged, *, filler: bool) -> list[Batch]:
        return list(self._encoded.assembler().batches(plan, return_tensors="np", filler=filler, **self._draws))


class _RankSummary(NamedTuple):
    """What a rank tells the others of its own records."""

    fewest_batches: int = 0
    targets: int = 0
    error: str | None = None


def _own_share(make_update: Callable[[], _Update], rank: int, group: Any) -> tuple[list[Batch], int]:
    """Agree with the other ranks on the number of batches. Return this rank's, and the targets of all."""
    try:
        update = make_update()
        report = _RankSummary(update.fewest_batches, update.targets)
    except Exception as error:
        from_each_rank(_RankSummary(error=str(error)), group)  # or the other ranks would wait for ever
        raise
    reports: list[_RankSummary] = from_each_rank(report, group)
    for number, each in enumerate(reports):
        if each.error is not None:
            raise Error(f"Rank {number} could not batch its records: {each.error}")

    needs = [each.fewest_batches for each in reports]
    steps = max(needs)
    batches = update.share(steps, 0, 1)
    if steps and not all(needs):  # a rank without records has nothing to make a filler from
        lender = needs.index(steps)
        lent = from_each_rank(update.filler() if rank == lender else None, group)[lender]
        batches = batches or [copy.deepcopy(lent) for _ in range(steps)]
    return batches, sum(each.targets for each in reports)


def _find_rank(rank: int | None, world_size: int | None, group: Any, *, own: bool) -> tuple[int, int]:
    if process_group() and (group is not None or (own and world_size != 1)):
        return rank_in_group(rank, world_size, group)
    rank, world_size = find_rank(rank, world_size)
    if own and world_size > 1:
        raise SpecError(
            f"With own=True the {world_size} ranks must agree on their number of batches, but torch.distributed has "
            "not started. Start it first, or give every rank all the records."
        )
    return rank, world_size
