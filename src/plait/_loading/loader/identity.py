"""Whether a saved state belongs to a dataset, and where to resume one that does not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from plait._data.dataset import RecordSet
from plait._data.dataset.earlier import earlier_stores, stores_with_the_same_records
from plait._data.dataset.migrations import replaced_fingerprints
from plait._encoding.spec import keys
from plait._encoding.spec.spec import declaration_of

_DIFFERENCES = {"data": "other data", "spec": "another spec"}
# A spec may gain these in the middle of a run, from a newer recipe or to pin a day. The state's plan then decides.
_MAY_BE_GAINED = ("positives_of", "continues", "classes", "date", "lacks_target_language")


def differences(saved: Mapping[str, Any], records: RecordSet) -> list[str]:
    """What a state with these fingerprints was saved with: "other data", "another spec", or nothing else."""
    left = list(_DIFFERENCES)
    for fingerprints in _fingerprints_of_the_same(records):
        left = [name for name in left if saved[name] != fingerprints.get(name)]
        if not left:
            break
    return [_DIFFERENCES[name] for name in left]


def _fingerprints_of_the_same(records: RecordSet) -> Iterator[Mapping[str, str]]:
    """The dataset's own, and then those that an earlier release gave the same records."""
    yield records.fingerprints
    for option in _MAY_BE_GAINED:
        yield {"spec": keys.fingerprint_of(declaration_of(records.spec), without=(option,))}
    if records.folder and (replaced := replaced_fingerprints(records.stores[0].manifest)):
        yield replaced
    same = {store.manifest.key: list(stores_with_the_same_records(store)) for store in records.stores}
    for number in range(max(map(len, same.values()))):
        chosen = {key: found[min(number, len(found) - 1)] for key, found in same.items() if found}
        earlier = records.fingerprints_on(lambda store: chosen.get(store.manifest.key, store.manifest))  # noqa: B023
        yield {"data": earlier["data"]}


def knows_states_without_a_plan(records: RecordSet) -> bool:
    """Whether a state of revision 1, which names no plan, is sure to be a place in this dataset's."""
    manifests = [store.manifest for store in records.stores]
    return all(manifest.revision == 1 or replaced_fingerprints(manifest) for manifest in manifests)


def way_to_the_earlier_store(datasets: Sequence[RecordSet], saved_data: Sequence[Any]) -> str:
    """The sentences that tell how to finish a run that an earlier release began."""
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
