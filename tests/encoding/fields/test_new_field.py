"""The architecture page says that a new field is one file. This is that file, for a field that draws."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from lengths import loader

import plait
from plait._core.randomness import draw_below, epoch_salt, hash_with
from plait._encoding.fields.node import Field, FieldColumns, Node, Numbers
from plait._encoding.fields.numbers import read_numbers


@dataclass(frozen=True)
class Jittered(Field):
    """A whole number, plus a fresh draw below `most` in each epoch."""

    column: str
    most: int = 100

    def _compile(self, where):
        return JitteredNode(self, where)

    def _as_stored(self):
        return replace(self, most=100)


class JitteredNode(Node):
    varies = True

    def __init__(self, field, where):
        super().__init__(where)
        self.field, self.reads, self.column = field, {field.column: False}, f"{self.path}.numbers"

    def encode(self, rows, state):
        return FieldColumns({self.column: read_numbers(rows, self.field.column, "int64")[0]})

    def lay_out(self, rows, batch, out):
        values = batch.columns[self.column][rows]
        out[self.name] = values + draw_below(hash_with(values, epoch_salt(batch.seed, batch.epoch)), self.field.most)

    def numbers(self, columns, rows):
        return Numbers(columns[self.column][rows], np.ones(len(rows), bool))


def spec_of(most):
    return plait.Spec({"ids": plait.Tokens("ids"), "n": Jittered("n", most)})


def test_it_is_prepared_saved_drawn_joined_reused_and_inspected():
    rows = [{"ids": [number], "n": 1000 * number} for number in range(8)]
    data = plait.concat([plait.load(plait.prepare(some, spec_of(50)).path) for some in (rows[:3], rows[3:])])
    batches = loader(data, batch_size=8, shuffle=False)
    first, second = (next(iter(batches))["n"].tolist() for _ in range(2))
    assert first != second == spec_of(50).collate(rows, epoch=1, return_tensors="np")["n"].tolist()
    assert data.with_spec(spec_of(1))[5]["n"].tolist() == [5000]
    assert plait.inspect(data, records=[4]).to_dict()["records"][0]["values"] == {"n": 4000}
    with pytest.raises(plait.SpecError, match="Pass epoch="):
        spec_of(50).collate(rows, return_tensors="np")
