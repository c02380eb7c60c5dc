"""What the tests of streamed stores share."""

import numpy as np
from lengths import loader

import plait

SPEC = plait.Spec({"text": plait.Tokens("ids")}, main="text")


def token_store(folder, count=40, *, length=300, first=1, spec=SPEC):
    """Record `n` repeats the token `first + n`."""
    plait.prepare([{"ids": [first + n] * length} for n in range(count)], spec, out=folder)
    return folder


def streamed(paths, slice_bytes=4000, **options):
    return plait.load(paths, streaming=True, slice_bytes=slice_bytes, **options)


def first_tokens(data):
    """Of each record, in order."""
    batches = loader(data, batch_size=64, shuffle=False)
    return [token for batch in batches for token in batch["input_ids"][:, 0].tolist()]


def rows(data, epochs=1):
    """All that a loader delivers, with each row in a batch of its own, by its epoch, its record and its window."""
    batches, found = loader(data, batch_size=1, seed=5), []
    for epoch in range(epochs):
        for batch in batches:
            info = _described({name: getattr(batch.info, name, None) for name in ("members", "raw", "ids")})
            windows = () if batch.info.windows is None else batch.info.windows.tolist()
            found.append(((epoch, *batch.info.records.tolist(), *windows), _described(dict(batch)), info))
    assert found
    return sorted(found, key=lambda row: row[0])


def _described(value):
    if isinstance(value, dict):
        # A streaming loader knows a query's other positives only among the records that it has at hand.
        return {key: _described(inner) for key, inner in value.items() if key != "positives"}
    return (value.dtype, value.shape, value.tolist()) if isinstance(value, np.ndarray) else value
