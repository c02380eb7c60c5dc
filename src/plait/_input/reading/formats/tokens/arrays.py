"""An array of token ids in a file: NumPy's, llm.c's, or a raw one without a header."""

from __future__ import annotations

import codecs
import io
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait._core.errors import RecordError
from plait._core.ragged import Array
from plait._input.reading.files.ranges import RangedFile
from plait._input.token_documents import Vocabulary

HEAD_BYTES = 1 << 18
WRONG_TOKENIZER = "Pass the tokenizer that the file was made with"
INCOMPLETE = "Copy it again if it is incomplete"

_LLM_C_HEADER = 1024  # bytes: 256 of int32, which start with a magic number, a version and the number of tokens
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_ANY_VOCABULARY = 1 << 20  # no tokenizer has more ids
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x19]")
_SAVE_AGAIN = "Save it with numpy.save, which writes the type into the file"


@dataclass(frozen=True)
class TokenArray:
    """`count` ids of one `dtype`, from the byte `offset` of a file to its end."""

    file: RangedFile
    dtype: np.dtype[Any]
    offset: int
    count: int

    @classmethod
    def checked(cls, file: RangedFile, dtype: Any, offset: int, count: int, vocabulary: Vocabulary) -> TokenArray:
        dtype = np.dtype(dtype)
        if (size := offset + count * dtype.itemsize) != file.size:
            problem = f"it should have {size:,} bytes for {count:,} ids of {dtype.name}, but has {file.size:,}"
            raise RecordError(file.name, None, problem, INCOMPLETE)
        if dtype.kind != "f" and np.iinfo(dtype).max < vocabulary.size - 1:
            problem = f"its ids are {dtype.name}, which cannot hold the tokenizer's {vocabulary.size:,} ids"
            raise RecordError(file.name, None, problem, WRONG_TOKENIZER)
        return cls(file, dtype, offset, count)

    def read(self, start: int, stop: int) -> Array:
        """Return these ids, or those up to the last."""
        size = self.dtype.itemsize
        return np.frombuffer(self.file.read_range(self.offset + start * size, self.offset + stop * size), self.dtype)


def is_text(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return not _CONTROL_BYTES.search(head)


def flat_array(file: RangedFile, head: bytes, vocabulary: Vocabulary) -> TokenArray:
    """Find the array by the file's start. Its ending tells nothing, since OLMo's raw files end in .npy."""
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_array(file, head, vocabulary)
    if head.startswith(b"version https://git-lfs"):
        raise RecordError(file.name, None, "this is a Git LFS pointer, not the data", "Run git lfs pull")
    if len(head) >= _LLM_C_HEADER:
        magic, version, count = np.frombuffer(head, "<i4", 3).tolist()
        if name := _LLM_C_TYPES.get((magic, version)):
            return TokenArray.checked(file, name, _LLM_C_HEADER, count, vocabulary)
    dtype = _raw_dtype(file, head, vocabulary)
    return TokenArray.checked(file, dtype, 0, -(-file.size // dtype.itemsize), vocabulary)


def _numpy_array(file: RangedFile, head: bytes, vocabulary: Vocabulary) -> TokenArray:
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception:  # NumPy's parser of headers lets several kinds through
        raise RecordError(file.name, None, "its NumPy header is broken", INCOMPLETE) from None
    if dtype.kind not in "iu":
        problem = f"token ids are whole numbers, but this array holds {dtype.name}"
        raise RecordError(file.name, None, problem, "Save the ids as one array of uint16 or uint32")
    if len(shape) != 1:
        problem = f"it must be one run of token ids, not an array of shape {list(shape)}"
        cure = "If each row goes on from the one before, save array.ravel(). Otherwise read the rows with plait.Tokens"
        raise RecordError(file.name, None, problem, cure)
    return TokenArray.checked(file, dtype, stream.tell(), shape[0], vocabulary)


def _raw_dtype(file: RangedFile, head: bytes, vocabulary: Vocabulary) -> np.dtype[Any]:
    """Return the widest type under which the file's start could be some tokenizer's ids.

    Too narrow a type would pass unnoticed, as it only puts zeros between the ids. Too wide a type joins two ids into
    one far beyond the vocabulary, which is an error, unless every second id of the whole file is 0.
    """
    for size in (8, 4):
        ids = np.frombuffer(head, f"<u{size}", len(head) // size)
        if len(ids) and (ids.max() < vocabulary.size or _are_another_tokenizers(ids)):
            # If 0 is the end token, some documents of one token each look like a single one of a wider type.
            may_be_single_tokens = vocabulary.end_id == 0 and len(head) == file.size and ids.all()
            if may_be_single_tokens or not ids.any():
                raise RecordError(file.name, None, "it has no header, and its ids do not show their type", _SAVE_AGAIN)
            return ids.dtype
    return np.dtype("<u2")


def _are_another_tokenizers(ids: Array) -> bool:
    """Tell ids of a larger vocabulary, which must be refused, from pairs of small uint16 ids such as DNA's."""
    if ids.max() >= _ANY_VOCABULARY:
        return False
    return bool(np.median(ids) < 1 << 16 or (len(ids) >= 16 and (ids % (1 << 16)).max() >= 256))
