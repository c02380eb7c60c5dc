"""Notice ranks that divide an update as if all had the same records, though each has its own."""

from __future__ import annotations

from collections import deque
from typing import Any

from plait._core.errors import Error

_recent: deque[str] = deque(maxlen=64)  # the digests of this process's latest updates


def require_same_updates(distributed: Any, group: Any, digest: str) -> None:
    """Compare this rank's latest updates with the next rank's, and refuse to go on if none is the same.

    The digests go through torch's key-value store, so no rank waits for another. A rank may thus be an update ahead,
    or make calls of its own, and a mistake shows only once both ranks have had two updates.
    """
    from torch.utils.data import get_worker_info

    if get_worker_info():  # a forked worker shares its parent's connection to the store
        return
    store = distributed.distributed_c10d._get_default_store()  # noqa: SLF001
    ranks = distributed.get_process_group_ranks(group or distributed.group.WORLD)
    own = distributed.get_rank()
    other = ranks[(ranks.index(own) + 1) % len(ranks)]
    _recent.append(digest)
    store.set(f"plait/updates/{own}", " ".join(_recent))
    theirs = store.get(f"plait/updates/{other}").decode().split() if store.check([f"plait/updates/{other}"]) else []
    if min(len(theirs), len(_recent)) > 1 and set(theirs).isdisjoint(_recent):
        raise Error(
            f"Ranks {own} and {other} were given other records, and each takes only its share of them, so records are "
            "lost. Pass own=True if each rank has its own, or give every rank all of them in one order."
        )
