"""What the saved states of all loaders share: their checks, and whether one belongs to a dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from plait._core.arguments import require_count
from plait._core.errors import Error, show
from plait._data.dataset import RecordSet
from plait._data.dataset.migrations import earlier_stores, replaced_fingerprints, stores_with_the_same_records
from plait._loading.loader.plans import Plans

STATE_VERSION, STREAMING_VERSION = 1, 2
_SAVED_ONLY_IF_SET: dict[str, Any] = {"count": "padded", "together": None}  # a state without them means these
AFRESH = "Without the state, set_epoch() starts an epoch from its beginning, which repeats what the run saw of it."


@contextmanager
def as_saved() -> Iterator[None]:
    """Turn the errors of reading a state, any part of which may have another type by now, into one message."""
    try:
        yield
    except Error:
        raise
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise Error(f"The state is damaged ({error!r}). Pass it as it was saved. {AFRESH}") from error


def require_version(state: Mapping[str, Any], wanted: int = STATE_VERSION) -> None:
    if not isinstance(state, Mapping) or "version" not in state:
        raise Error(f"{show(state)} is not a loader's state. Pass what state_dict() returned.")
    was_streaming = "accounts" in state
    if was_streaming != (wanted == STREAMING_VERSION):
        refuse_changes([f"streaming={was_streaming}"])
    if state["version"] != wanted:
        raise Error(
            f"The state has version {show(state['version'])}, and this plait reads version {wanted}. "
            f"Resume with the release that saved it. {AFRESH}"
        )


def saved_settings(plans: Plans) -> dict[str, Any]:
    settings = asdict(plans.settings) | {"distinct": plans.distinct}
    return {name: value for name, value in settings.items() if (name, value) not in _SAVED_ONLY_IF_SET.items()}


def changed_settings(saved: Mapping[str, Any], plans: Plans) -> list[str]:
    now = _SAVED_ONLY_IF_SET | saved_settings(plans)
    require_keys(saved, [name for name in now if name not in _SAVED_ONLY_IF_SET])
    saved = {**_SAVED_ONLY_IF_SET, **saved}
    return [f"{name}={show(saved[name])} (now {show(now[name])})" for name in now if saved[name] != now[name]]


def require_position(epoch: int, position: Sequence[int]) -> None:
    require_count("The state's epoch", epoch, least=0)
    for delivered in position:
        require_count("The state's count of delivered records", delivered, least=0)


def require_within_epoch(epoch: int, delivered: int, plans: Plans) -> None:
    if delivered > plans.rows_in(epoch):
        raise Error(f"The state has delivered {delivered} records of {plans.rows_in(epoch)}. Pass it as it was saved.")


def require_keys(state: Mapping[str, Any], names: Sequence[str]) -> None:
    if missing := [name for name in names if not isinstance(state, Mapping) or name not in state]:
        raise Error(f"The state lacks {show(missing)}. Pass all that state_dict() returned.")


def refuse_changes(changes: Sequence[str], other_cure: str = AFRESH) -> None:
    if changes:
        raise Error(
            f"The state was saved with {' and '.join(changes)}, so its position means nothing here. "
            f"Restore that. {other_cure}"
        )


_DIFFERENCES = {"data": "other data", "spec": "another spec"}
# A spec may gain these in the middle of a run, from a newer recipe or to pin a day. The state's plan then decides.
_MAY_BE_GAINED = ("positives_of", "continues", "classes", "date", "lacks_target_language")


def differences(saved: Mapping[str, Any], records: RecordSet) -> list[str]:
    """List what a state with these fingerprints was saved with: "other data", "another spec", or neither."""
    left = list(_DIFFERENCES)
    for fingerprints in _fingerprints_of_the_same(records):
        left = [name for name in left if saved[name] != fingerprints.get(name)]
        if not left:
            break
    return [_DIFFERENCES[name] for name in left]


def _fingerprints_of_the_same(records: RecordSet) -> Iterator[Mapping[str, str]]:
    """Yield the dataset's own fingerprints, and then those that an earlier release gave the same records."""
    yield records.fingerprints
    for option in _MAY_BE_GAINED:
        yield {"spec": records.compiled.declaration.fingerprint(without=(option,))}
    if records.folder and (replaced := replaced_fingerprints(records.stores[0].manifest)):
        yield replaced
    same = {store.manifest.key: list(stores_with_the_same_records(store)) for store in records.stores}
    for number in range(max(map(len, same.values()))):
        chosen = {key: found[min(number, len(found) - 1)] for key, found in same.items() if found}
        earlier = records.fingerprints_on(lambda store: chosen.get(store.manifest.key, store.manifest))  # noqa: B023
        yield {"data": earlier["data"]}


def knows_states_without_a_plan(records: RecordSet) -> bool:
    """Say whether a state of revision 1, which names no plan, is sure to be a position in this dataset's plan."""
    manifests = [store.manifest for store in records.stores]
    return all(manifest.revision == 1 or replaced_fingerprints(manifest) for manifest in manifests)


def way_to_the_earlier_store(datasets: Sequence[RecordSet], saved_data: Sequence[Any]) -> str:
    """Return the sentences that tell how to finish a run that an earlier release began."""
    stores = [store for records in datasets for store in records.stores]
    same_input = [*saved_data, *(store.manifest.about["fingerprints"]["data"] for store in stores)]
    found = {
        f"plait.load({str(folder)!r})": None
        for store in stores
        for folder, manifest in earlier_stores(store)
        if folder.parent == store.folder or manifest.about["fingerprints"]["data"] in same_input
    }
    opening = "If an earlier release saved it, finish the run on that release's store, with"
    if found:
        where = f"{opening} {' or '.join(found)}."
    else:
        where = f"{opening} plait.load: it is a folder data-<key> in out, or `plait cache list` shows it."
    is_view = any(records.folder is None for records in datasets)
    return where + (" Make the same view of it, and pass by=False to a split that had no by=." if is_view else "")
