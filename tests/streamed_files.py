"""What the tests of streaming from raw files share: a pass over them, and the same from their store."""

import json
import random
from typing import NamedTuple

from stores import text_spec, words
from support import plain

import plait

_rng = random.Random(0)
ROWS = [{"text": f"{words(_rng, 20)} é\u2028{number}", "n": number} for number in range(60)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


class Pass(NamedTuple):
    rows: list[str]
    counts: tuple
    skipped: list[tuple]


def one_by_one(data, **options):
    return plait.Loader(data, batch_size=1, return_tensors="np", **options)


def pass_over(data, **options):
    """Everything in each row's batch, and what became of all records, in an order that the loader has no say in."""
    loader = one_by_one(data, **options)
    rows = sorted(json.dumps(plain(dict(batch))) for batch in loader)
    summary = loader.summary if isinstance(data, plait.StreamingDataset) else data.summary
    counts = summary.kept, summary.cut, summary.skipped, summary.dropped, summary.reasons
    return Pass(rows, counts, sorted((each.message, each.reason) for each in summary.skipped_records()))


def stored(source, spec=None, **options):
    return pass_over(plait.prepare(source, spec or text_spec(), **options))


def streaming(source, spec=None, slice_bytes=400, **options):
    return plait.prepare(source, spec or text_spec(), streaming=True, slice_bytes=slice_bytes, **options)


def streamed(source, spec=None, **options):
    return pass_over(streaming(source, spec, **options))


def origins_by_n(source, **options):
    loader = one_by_one(streaming(source, text_spec(keep=["n"]), **options))
    return {batch.info.raw["n"][0]: str(batch.info.origins[0]) for batch in loader}
