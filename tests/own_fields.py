"""Fields as a user would write them, in a module that workers can import."""

from dataclasses import dataclass, replace

import numpy as np

import plait

SETTINGS = {"most": 5}


@dataclass(frozen=True)
class Jittered(plait.Field):
    """A whole number, plus a fresh draw below `most` in each epoch."""

    column: str
    most: int = 1000

    def reads(self):
        return {"number": self.column}

    def lay_out(self, stored, keys):
        return stored["number"] + (keys % np.uint64(self.most)).astype(np.int64)


@dataclass(frozen=True)
class Frames(plait.Field):
    """A matrix for each record, with any number of frames."""

    column: str = "frames"
    shape: tuple = (2,)
    varies = False

    def reads(self):
        return [self.column]

    def encode(self, records):
        return {"values": [np.array(each, np.float32).reshape((-1, *self.shape)) for each in records[self.column]]}

    def lay_out(self, stored, keys):
        return {"values": stored["values"].pad(0), "mask": stored["values"].mask()}


@dataclass(frozen=True)
class Reversed(plait.Field):
    """A stream's ids as inputs, and the same backwards as labels."""

    stream: plait.Field
    with_labels: bool = True
    varies = False

    def reads(self):
        return {"input_ids": self.stream}

    def lay_out(self, stored, keys):
        ids = stored["input_ids"]
        labels = {"labels": plait.Ragged.of(row[::-1] for row in ids).pad(-100)} if self.with_labels else {}
        return {"input_ids": ids.pad(0), "attention_mask": ids.mask(), "widths": ids.lengths, **labels}

    def for_inference(self):
        return replace(self, with_labels=False)


@dataclass(frozen=True)
class Capped(plait.Field):
    """A number up to a limit, which is a global value and no option."""

    varies = False

    def reads(self):
        return ["n"]

    def encode(self, records):
        return {"n": np.minimum(records["n"], SETTINGS["most"])}

    def lay_out(self, stored, keys):
        return {"n": stored["n"], "most": SETTINGS["most"]}
