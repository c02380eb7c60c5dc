"""A ledger as JSON, and back."""

from __future__ import annotations

import base64
import datetime
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from plait._core.notes import NoteCounts
from plait._core.ragged import Array, Ragged
from plait._loading.loader.streaming.ledger import ENTRY, MEASURES, Account, Ledger, Progress, Tail, Tally

_COUNTS = np.dtype([(name, "<i8") for name in ("numbers", "sections", "taken")])
_ACCOUNT_NUMBERS = ("seed", "lap", "last_lap", "blocks")
_LEDGER_NUMBERS = ("epoch", "step", "rounds", "amount")


def packed(table: Array) -> str:
    """Write a structured array of int64 as text. Like bytes of each column stand together, which compresses best."""
    return _as_text(np.ascontiguousarray(table).view(np.uint8).reshape(len(table), table.itemsize).T.tobytes())


def unpacked(text: str, dtype: np.dtype[Any]) -> Array:
    return _as_bytes(text).reshape(dtype.itemsize, -1).T.copy().reshape(-1).view(dtype)


def as_json(value: object) -> Any:
    """Return a value as it would be after a way through a JSON file."""
    return json.loads(json.dumps(value))


def save_ledger(ledger: Ledger, progress: Progress | None) -> dict[str, Any]:
    state = {name: getattr(ledger, name) for name in _LEDGER_NUMBERS}
    state |= {"shares": list(ledger.shares), "date": ledger.date, "accounts": list(map(_save_account, ledger.accounts))}
    if progress is None:
        return state | {"round": None}
    delivered = []
    for account, rows in zip(ledger.accounts, progress.rows, strict=True):
        flags = np.zeros_like(account.left.values)
        flags[rows] = True
        delivered.append(_as_text(np.packbits(flags).tobytes()))
    return state | {"round": {"steps": progress.steps, "amounts": list(progress.amounts), "delivered": delivered}}


def read_ledger(state: Mapping[str, Any]) -> tuple[Ledger, Progress | None]:
    """Raise an error of Python's own for a state that is damaged."""
    accounts = tuple(_read_account(saved, _count(state["world_size"])) for saved in state["accounts"])
    numbers = {name: _count(state[name]) for name in _LEDGER_NUMBERS}
    date = None if state["date"] is None else datetime.date.fromisoformat(state["date"]).isoformat()
    ledger = Ledger(accounts, **numbers, shares=tuple(map(float, state["shares"])), date=date)
    if (saved := state["round"]) is None:
        return ledger, None
    rows = [
        np.flatnonzero(_read_flags(text, len(account.left.values)))
        for account, text, _ in zip(accounts, saved["delivered"], ledger.shares, strict=True)
    ]
    amounts = [_count(amount) for _, amount in zip(accounts, saved["amounts"], strict=True)]
    return ledger, Progress(_count(saved["steps"]), rows, amounts)


def _save_account(account: Account) -> dict[str, Any]:
    counts = np.rec.fromarrays([account.numbers, account.sections, account.taken], dtype=_COUNTS)
    return {
        **{name: getattr(account, name) for name in _ACCOUNT_NUMBERS},
        "counts": packed(counts),
        "tails": as_json(account.tails),
        "claims": packed(account.claims),
        "opened": packed(account.opened),
        "left": _as_text(np.packbits(account.left.values).tobytes()),
        "read": dict(account.read),
        "owed": account.owed,
        "tally": as_json(asdict(account.tally)),
    }


def _read_account(saved: Mapping[str, Any], world_size: int) -> Account:
    counts, claims, opened = (
        unpacked(saved[name], dtype) for name, dtype in (("counts", _COUNTS), ("claims", ENTRY), ("opened", ENTRY))
    )
    tails = tuple(Tail(*map(_count, tail[:4]), tuple(map(_count, tail[4]))) for tail in saved["tails"])  # type: ignore[call-arg, arg-type]
    shards = [*claims["shard"], *opened["shard"], *(tail.shard for tail in tails)]
    ranks = [*claims["owner"], *opened["owner"], *(rank for tail in tails for rank in tail.holders)]
    if max(shards, default=0) >= len(counts) or max(ranks, default=0) >= world_size:
        raise ValueError("it names a shard or a rank that it does not have")
    tally = saved["tally"]
    reasons = {reason: _count(count) for reason, count in dict(tally["reasons"]).items()}
    totals = (_count(tally[name]) for name in ("lap", "kept", "cut", "dropped"))
    return Account(
        **{name: _count(saved[name]) for name in _ACCOUNT_NUMBERS},
        numbers=counts["numbers"].copy(),
        sections=counts["sections"].copy(),
        taken=counts["taken"].copy(),
        tails=tails,
        claims=claims,
        opened=opened,
        left=Ragged.from_lengths(_read_flags(saved["left"], int(opened["rows"].sum())), opened["rows"]),
        read={name: _count(saved["read"][name]) for name in ("slices", *MEASURES)},
        owed=float(saved["owed"]),
        tally=Tally(*totals, reasons=reasons, notes=list(NoteCounts(tally["notes"]))),  # type: ignore[misc, arg-type]
    )


def _count(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is no count")
    return value


def _read_flags(text: str, count: int) -> Array:
    bits = _as_bytes(text)
    if len(bits) != -(-count // 8):
        raise ValueError("its flags do not fit its slices")
    return np.unpackbits(bits, count=count).astype(np.bool_)


def _as_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def _as_bytes(text: str) -> Array:
    try:
        return np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    except zlib.error as error:
        raise ValueError(error) from None
