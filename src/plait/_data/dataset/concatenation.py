"""Several datasets of one spec as one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._core.arrays import IS_USABLE, KEPT_COLUMNS, Arrays, require_one_row_shape
from plait._core.chain import ChainedArray
from plait._core.errors import SpecError, show
from plait._core.folders import scratch_folder
from plait._core.hashing import fingerprint
from plait._core.ragged import Array, offsets_of
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.stored import ROWS, SAVED
from plait._data.dataset.summary import Summary, added_up
from plait._data.store.joining import StreamedArray, join
from plait._data.store.manifest import Manifest
from plait._data.store.parts import write_part
from plait._data.store.store import Store
from plait._encoding.fields.groups.ids import RECORD_IDS
from plait._encoding.spec.added import Added, AddedValues
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.declaration import difference
from plait._encoding.spec.label_values import LabelValues, PerLabel


class Concatenation(RecordSet):
    """The numbers run on from one piece to the next. A store that several pieces read is joined only once."""

    def __init__(self, pieces: Sequence[RecordSet]) -> None:
        if unlike := why_unlike({str(number): piece for number, piece in enumerate(pieces)}):
            raise SpecError(f"{unlike}.")
        self._pieces, self._firsts = pieces, offsets_of([piece.count for piece in pieces])[:-1].tolist()
        self.spec = pieces[0].spec
        self.stores = list({store.manifest.key: store for piece in pieces for store in piece.stores}.values())
        self.arrays = _joined_arrays(self.stores, self.compiled)
        self._stored = np.concatenate([_stored_rows(piece, self.stores) for piece in pieces])
        self.count, self.source_count = len(self._stored), sum(piece.source_count for piece in pieces)
        self.usable = np.concatenate([first + piece.usable for first, piece in zip(self._firsts, pieces, strict=True)])
        self.added = {name: AddedValues.concatenate([each.added[name] for each in pieces]) for name in pieces[0].added}
        self.per_label = {
            name: LabelValues.concatenate([each.per_label[name] for each in pieces]) for name in pieces[0].per_label
        }
        self.input_fingerprint = fingerprint("concat", [piece.input_fingerprint for piece in pieces])
        self.date = next(filter(None, (piece.date for piece in pieces)), None)

    def __reduce__(self) -> tuple[object, ...]:
        return Concatenation, (self._pieces,)

    def fingerprints_on(self, manifest_of: Callable[[Store], Manifest]) -> dict[str, str]:
        pieces = [piece.fingerprints_on(manifest_of) for piece in self._pieces]
        return pieces[0] | {"data": fingerprint("concat", [piece["data"] for piece in pieces])}

    def locate(self, numbers: Array) -> Array:
        return self._stored.take(numbers)

    def origins(self) -> Array:
        firsts = offsets_of([piece.source_count for piece in self._pieces])
        return np.concatenate([first + piece.origins() for first, piece in zip(firsts, self._pieces, strict=False)])

    def summary(self) -> Summary:
        return added_up([piece.summary() for piece in self._pieces], self._firsts)


def why_unlike(pieces: Mapping[str, RecordSet]) -> str | None:
    """Say what keeps these datasets from being joined, and the cure. Return None if nothing does."""
    return why_unlike_makeups(
        {
            name: Makeup.of(piece.compiled, piece.stores[0].manifest, piece.added, piece.per_label)
            for name, piece in pieces.items()
        }
    )


def why_unlike_makeups(makeups: Mapping[str, Makeup]) -> str | None:
    (first_name, first), *others = makeups.items()
    for name, other in others:
        if found := first.why_unlike(other, "Give them one with with_spec()"):
            return f"Datasets {first_name} and {name} {found}"
    return None


class Makeup(NamedTuple):
    """What datasets must have in common to be joined. Only a store has `own_code`, the hash of the user's fields."""

    compiled: CompiledSpec
    own_code: object
    added_shapes: dict[str, tuple[int, ...]]

    @classmethod
    def of(cls, compiled: CompiledSpec, manifest: Manifest, added: Added, per_label: PerLabel) -> Makeup:
        shapes = {str(name): own.values.shape[1:] for name, own in added.items()}
        shapes |= {f"{name} for each label of {own.stream}": own.shape for name, own in per_label.items()}
        return cls(compiled, manifest.about.get("own_fields", {}).get("code"), shapes)

    def why_unlike(self, other: Makeup, cure_for_same_tokens: str) -> str | None:
        """End the sentence "The two ...", and add the cure. Return None if they can be joined."""
        one, another = self.compiled.declaration, other.compiled.declaration
        if found := difference(one.all_options(), another.all_options()):
            has_same_tokens = not difference(one.stored_options(), another.stored_options())
            return f"have unlike specs: {found}. {cure_for_same_tokens if has_same_tokens else 'Prepare them with one'}"
        if self.added_shapes != other.added_shapes:
            shapes = f"{show(self.added_shapes)} and {show(other.added_shapes)}"
            return f"have unlike added values: {shapes}. Add the same to each"
        if self.own_code and other.own_code and self.own_code != other.own_code:
            return "were prepared when a field of your own had different code. Prepare the older one again"
        if _choices(self.compiled) != _choices(other.compiled):
            return "were prepared by releases whose choices have other tokens. Prepare them again"
        return None


def _choices(compiled: CompiledSpec) -> list[object]:
    return [(node.choices.tokens, node.is_prompt) for node in compiled.all_streams.values() if node.choices]


def _joined_arrays(stores: Sequence[Store], compiled: CompiledSpec) -> Arrays:
    """Join the stores' arrays. Tokens stay where they are, and the arrays that index them go to a mapped file."""
    if len(stores) == 1:
        return stores[0].arrays
    index, chains = join_pieces([store.arrays for store in stores], compiled)
    with scratch_folder() as folder:
        return {**write_part(folder / "index", index), **chains}  # maps outlive the file


def join_pieces(pieces: Sequence[Arrays], compiled: CompiledSpec) -> tuple[dict[str, StreamedArray], dict[str, Any]]:
    """Return the arrays that index the tokens, joined, and those of the tokens, chained without a copy."""
    for group in compiled.groups:
        pieces = list(map(group.candidates.completed, pieces))
    names = {name for name in pieces[0] if all(name in piece for piece in pieces)}
    names = {name for name in names if name != ROWS and not name.startswith(("/tables/", SAVED))}
    of_tokens = (name for node in compiled.nodes for name in node.token_arrays)
    chained = names.intersection([KEPT_COLUMNS, RECORD_IDS.text, *of_tokens])
    # A user's field stores no array for what is empty in every record.
    custom = {name for node in compiled.custom_nodes for piece in pieces for name in piece if node.owns(name)}
    names, chained = names | custom, chained | {name for name in custom if name.endswith(".values")}
    chains: dict[str, Any] = {}
    for name in chained:
        arrays = [piece[name] for piece in pieces if name in piece]
        require_one_row_shape(name, [array.shape for array in arrays])
        chains[name] = ChainedArray(arrays)
    return join(pieces, names - chained), chains


def _stored_rows(piece: RecordSet, stores: Sequence[Store]) -> Array:
    """Return where the piece's records lie once all `stores` are joined."""

    def firsts(stores: Sequence[Store]) -> Array:
        return offsets_of([len(store.arrays[IS_USABLE]) for store in stores])[:-1]

    joined = dict(zip((store.manifest.key for store in stores), firsts(stores), strict=True))
    own, rows = firsts(piece.stores), piece.locate(np.arange(piece.count))
    moves = np.array([joined[store.manifest.key] for store in piece.stores]) - own
    return rows + moves[own.searchsorted(rows, "right") - 1]
