"""A streaming dataset, or a mix of them, as a loader's source of plans."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from plait._core.errors import Error, SpecError, show, visible
from plait._core.hashing import fingerprint
from plait._core.ragged import Array, Ragged
from plait._core.randomness import salt
from plait._data.dataset.families import require_family_name
from plait._data.dataset.summary import Skipped, Summary, listing_of
from plait._data.mix.mix import StreamingMix
from plait._data.streaming.dataset import NoLength, StreamingDataset
from plait._encoding.spec.batch import Batch
from plait._encoding.spec.sharing import require_free_shapes
from plait._loading.loader.mix_options import distinct_fields, sizes_of
from plait._loading.loader.source import LoaderOptions, PlanSource, plan_source
from plait._loading.loader.state import STREAMING_VERSION, require_keys, require_version
from plait._loading.loader.streaming.changes import FIXED, Pairing, differing_options, pair_datasets
from plait._loading.loader.streaming.dealing import Dealer, on_other_ranks
from plait._loading.loader.streaming.held import HeldSlice
from plait._loading.loader.streaming.ledger import Account, Ledger, Tally
from plait._loading.loader.streaming.matching import marks_of
from plait._loading.loader.streaming.passes import Bookmark, StreamingPass
from plait._loading.loader.streaming.pool import PlanOptions
from plait._loading.loader.streaming.ranks import Ranks
from plait._loading.loader.streaming.reading import SliceReader
from plait._loading.loader.streaming.state import as_json, packed, read_ledger, save_ledger
from plait._loading.loader.streaming.workers import Workers

_LISTED = 1000  # skipped records
_HARDLY_SHUFFLED = (
    "{} will come nearly in its own order, since most of it is in very few files or row groups that can be read only "
    "from their start. Unless it is shuffled already, split it, save it as plain JSON Lines, or stream a store of it."
)


@plan_source.register(StreamingDataset)
@plan_source.register(StreamingMix)
class StreamingSource(PlanSource[Bookmark]):
    def __init__(self, data: StreamingDataset | StreamingMix, options: LoaderOptions) -> None:
        self.options, self.mixture = options, data._records
        mixture, settings = self.mixture, options.settings
        if settings.largest_first:
            raise SpecError("largest_first must know every batch in advance, which streaming does not. Leave it out.")
        if settings.together is not None:
            require_family_name(list(mixture.named_datasets.values()), settings.together, "together")
        self.ranks, self.plans = Ranks(options), []
        specs = [mixture.datasets[shared[0]].compiled for shared in mixture.sharing]
        for shared, distinct in zip(mixture.sharing, distinct_fields(specs, options.distinct), strict=True):
            own = replace(settings, **sizes_of(mixture.names[shared[0]], mixture, options.sizes))
            self.plans.append(PlanOptions(shared, mixture.datasets[shared[0]], own, distinct))
            if settings.count == "distinct":
                require_free_shapes(mixture.datasets[shared[0]].compiled)
        self.dealers = [
            Dealer(shards.shards, options.world_size, shuffle=settings.shuffle, is_endless=bool(mixture.weights))
            for shards in mixture.datasets
        ]
        for shards, dealer in zip(mixture.datasets, self.dealers, strict=True):
            if settings.shuffle and dealer.is_hardly_shuffled:
                warnings.warn(_HARDLY_SHUFFLED.format(visible(shards.name)), stacklevel=5)
        self._idle_reader: SliceReader | None = None
        self._skipped: dict[tuple[int, int], tuple[int, Callable[[], list[Skipped]]]] = {}
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_reader": None}

    def start(self, epoch: int, previous: Bookmark | None = None) -> Bookmark:
        """Under weights, the datasets go on from where the epoch before left them."""
        numbers = range(len(self.dealers))
        before = previous.latest if previous and previous.ledger.epoch == epoch - 1 else None
        if before is None or not before.step + before.rounds:
            if epoch and self.mixture.weights:
                raise Error(
                    f"Epoch {epoch} of a streaming mix with weights starts where epoch {epoch - 1} ended, which this "
                    "loader does not know. Keep one loader for the whole run, or load the state of the one before."
                )
            return Bookmark(Ledger(tuple(self._fresh_account(number, epoch) for number in numbers), epoch))
        accounts = []
        for number, account in zip(numbers, before.accounts, strict=True):
            if self.mixture.weights:
                accounts.append(replace(account, last_lap=account.oldest_lap))
                continue
            fresh = self._fresh_account(number, max(epoch, account.lap + 1))
            accounts.append(replace(fresh, tally=account.tally) if account.unread_lap > account.tally.lap else fresh)
        return Bookmark(replace(before, accounts=tuple(accounts), epoch=epoch, rounds=0, amount=0))

    def begin_pass(self, epoch: int, position: Bookmark) -> StreamingPass:
        return StreamingPass(self, position)

    def count_steps(self, epoch: int) -> int:
        raise NoLength("A loader that streams does not know how many batches are to come. Count the steps instead.")

    def describe(self, epoch: int) -> str:
        return f"{sum(len(shards.shards) for shards in self.mixture.datasets):,} streaming shards"

    def save(self, epoch: int, position: Bookmark) -> dict[str, Any]:
        state = {"version": STREAMING_VERSION, "world_size": self.options.world_size, **as_json(self._identity)}
        return state | save_ledger(position.ledger, position.progress() if position.progress else None)

    def restore(self, state: Mapping[str, Any], *, changed: bool = False) -> tuple[int, Bookmark]:
        require_version(state, STREAMING_VERSION)
        require_keys(state, ["world_size", "datasets", "mix", "accounts"])
        ledger, progress = read_ledger(state)
        pairings = pair_datasets(state["datasets"], self.mixture.names, self.mixture.datasets, self._marks)
        differences = list(dict.fromkeys(self._differences(state, pairings)))
        if differences and not changed:
            raise Error(
                f"The state was saved with {' and '.join(differences)}. Restore that or, to go on with the records "
                "that are left, pass changed=True."
            )
        if not differences and state["world_size"] == self.options.world_size:
            return ledger.epoch, Bookmark(ledger, None if progress is None else partial(_same, progress))
        ledger = ledger if progress is None else ledger.after(progress)
        if differences:
            accounts = (self._carried_over(number, pairing, ledger) for number, pairing in enumerate(pairings))
            amount = ledger.amount if state["mix"].get("by") == self.mixture.by else 0
            ledger = replace(ledger, accounts=tuple(accounts), shares=(), amount=amount)
        accounts = (on_other_ranks(account, self.options.world_size) for account in ledger.accounts)
        return ledger.epoch, Bookmark(replace(ledger, accounts=tuple(accounts)))

    def summary(self, position: Bookmark) -> Summary:
        tallies = [account.tally.as_summary() for account in position.ledger.accounts]
        listings = [listing for _, listing in self._skipped.values()]
        return Tally(0).plus(tallies).as_summary(partial(_listing, listings))

    def with_labels(self, filler: Batch, epoch: int) -> Batch:
        [name] = filler.info.datasets or [""]
        return self._one_row(self.mixture.names.index(name), filler=False)

    def filler(self, dataset: int) -> Batch:
        batch = self._one_row(dataset, filler=True)
        batch.info._origins = list
        batch.info.datasets = [self.mixture.names[dataset]] if self.mixture.is_mix else None
        return batch

    @contextmanager
    def reader(self, date: str, workers: Workers) -> Iterator[SliceReader]:
        """Lend a pass the reader that the last one left, so that a loop that was interrupted reads nothing again."""
        reader, self._idle_reader = self._idle_reader, None
        if reader is None or reader.date != date:
            reader = SliceReader(self.mixture.datasets, date)
        try:
            with reader.running(workers):
                yield reader
        finally:
            self._idle_reader = reader

    def remember_skipped(self, dataset: int, slices: Sequence[HeldSlice]) -> None:
        for held in slices:
            if sum(count for count, _ in self._skipped.values()) < _LISTED:
                self._skipped[dataset, int(held.identity)] = sum(held.encoded.reasons.values()), held.skipped

    def warn_of_skips(self, ledger: Ledger) -> None:
        if not self._has_warned and any(account.tally.reasons for account in ledger.accounts):
            self._has_warned = True
            summary = self.summary(Bookmark(ledger))
            counts = f"{summary.skipped:,} of the first {summary.kept + summary.cut + summary.skipped:,} records"
            warnings.warn(f"Skipped {counts}. loader.summary goes on counting, and lists them.", stacklevel=2)

    def _one_row(self, dataset: int, *, filler: bool) -> Batch:
        plan, tensors = Ragged.from_lengths(np.zeros(1, np.int64), [1]), self.options.delivery.return_tensors
        records, seed = self.mixture.first_records(dataset), self.options.settings.seed
        return next(records.batches(plan, epoch=0, seed=seed, return_tensors=tensors, filler=filler))

    def _fresh_account(self, dataset: int, lap: int) -> Account:
        sections = np.array([shard.sections for shard in self.mixture.datasets[dataset].shards], np.int64)
        seed = int(salt("streaming", self.options.settings.seed, self.mixture.names[dataset])) >> 12  # exact in JSON
        return Account(seed, np.arange(len(sections)), sections, np.zeros_like(sections), lap, lap, Tally(lap))

    def _carried_over(self, dataset: int, pairing: Pairing | None, ledger: Ledger) -> Account:
        account, shards = self._fresh_account(dataset, ledger.epoch), self.mixture.datasets[dataset]
        if pairing:
            saved = ledger.accounts[pairing.number]
            # Later laps may be dealt already. They lack any new shard, and without weights they are not wanted.
            if len(pairing.added(shards)) or not self.mixture.weights:
                saved = saved.without_later_laps()
            account = pairing.carry_over(saved, account, shards)
        return account if self.mixture.weights else replace(account, last_lap=account.lap)

    @cached_property
    def _marks(self) -> list[Array]:
        return [marks_of(shards.shards) for shards in self.mixture.datasets]

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """All that a state is a position in."""
        mixture, datasets = self.mixture, []
        for plan in self.plans:
            for number in plan.datasets:
                shards = mixture.datasets[number]
                datasets.append(
                    {
                        "name": mixture.names[number],
                        "spec": shards.compiled.declaration.fingerprint(),
                        "tokens": fingerprint(shards.compiled.declaration.stored_options()),
                        "options": {**asdict(plan.settings), "distinct": plan.distinct, **shards.options},
                        "shards": packed(self._marks[number]),
                    }
                )
        mix = {"by": mixture.by, "size": mixture.size, "separate": mixture.separate}
        return as_json({"datasets": datasets, "mix": mix | {"weights": mixture.weights and asdict(mixture.weights)}})

    def _differences(self, state: Mapping[str, Any], pairings: Sequence[Pairing | None]) -> Iterator[str]:
        """Yield what a run can go on from, if it is told to. Refuse what it cannot."""
        saved, mixture = state["datasets"], self.mixture
        if (names := [each["name"] for each in saved]) != list(mixture.names):
            yield f"{_naming(names)} (now {_naming(mixture.names)})"
        for name, difference in differing_options(state["mix"], self._identity["mix"]).items():
            yield "other weights" if name == "weights" else difference
        for now, shards, pairing in zip(self._identity["datasets"], mixture.datasets, pairings, strict=True):
            if pairing is None:
                continue
            then = saved[pairing.number]
            options = differing_options(then["options"], now["options"])
            fixed = [options[name] for name in FIXED if name in options]
            if then["tokens"] != now["tokens"]:
                fixed.append("a spec that makes other tokens")
            if fixed and (pairing.unchanged or len(pairing.changed)):
                raise Error(
                    f"The state was saved with {' and '.join(fixed)}, so it does not tell which records of "
                    f"{shards.name} are left, even with changed=True. Restore that, or start afresh without the state."
                )
            yield from options.values()
            if then["spec"] != now["spec"]:
                yield "another spec"
            yield from pairing.differences(shards)


def _naming(names: Sequence[str]) -> str:
    return "one dataset" if list(names) == [""] else f"the datasets {show(list(names))}"


def _same(value: Any) -> Any:
    return value


def _listing(listings: Sequence[Callable[[], list[Skipped]]]) -> Array:
    return listing_of(islice((record for listing in listings for record in listing()), _LISTED))
