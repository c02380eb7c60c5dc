"""The two fairseq objects that OFA's dataset takes, over BART's vocabulary. Workers import them by this name."""

import numpy as np
from support import BART, tokenizer

BOS, PAD, EOS, SIZE = 0, 1, 2, 50_265


class Bpe:
    def encode(self, text):
        return " ".join(map(str, tokenizer(BART)(text, add_special_tokens=False)["input_ids"]))


class Dictionary:
    def bos(self):
        return BOS

    def pad(self):
        return PAD

    def eos(self):
        return EOS

    def __len__(self):
        return SIZE

    def encode_line(self, line, add_if_not_exist=True, append_eos=True):
        return np.array([*map(int, line.split()), *[EOS] * append_eos], np.int32)
