"""CoEncoder's dual tokenizer: a context and a text, each with a tokenizer of its own."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from transformers import AutoTokenizer, BatchFeature, ProcessorMixin

from plait._core.arguments import require_one_of
from plait._core.errors import Error
from plait.compat._rows import Features, column, require_features
from plait.compat._stream import fill_values, pad_stream, padding_strategy

__all__ = ["CoEncoderDualTokenizer"]

_CONTEXT = "context_"
_PAD_OPTIONS = ("padding", "max_length", "pad_to_multiple_of", "padding_side", "return_attention_mask", "verbose")


class CoEncoderDualTokenizer(ProcessorMixin):  # type: ignore[misc]
    """Encodes and pads a context, under keys that start with `context_`, beside a text, under the usual keys.

    Options go to both tokenizers; those in `context_kwargs` and `text_kwargs` go to one, and take precedence.
    """

    attributes: ClassVar[list[str]] = ["context_tokenizer", "text_tokenizer"]
    context_tokenizer_class = text_tokenizer_class = "AutoTokenizer"

    def __init__(self, context_tokenizer: Any = None, text_tokenizer: Any = None) -> None:
        super().__init__(context_tokenizer, text_tokenizer)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any
    ) -> CoEncoderDualTokenizer:
        source = pretrained_model_name_or_path
        return cls(*(AutoTokenizer.from_pretrained(source, subfolder=name, **kwargs) for name in cls.attributes))

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        folder = Path(save_directory)
        for name in self.attributes:
            getattr(self, name).save_pretrained(str(folder / name), **kwargs)
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": type(self).__name__}), "utf-8")

    def __call__(
        self, context: Any = None, text: Any = None, return_tensors: str | None = None, **kwargs: Any
    ) -> BatchFeature:
        """Encode one pair or a batch of pairs. In a batch, a context of None gives a row with no tokens."""
        if context is None and text is None:
            raise Error("There is nothing to encode. Pass context, text or both.")
        for_context, for_text = _split_options({"return_tensors": return_tensors, **kwargs})
        are_batches = isinstance(context, list | tuple) and isinstance(text, list | tuple)
        words = for_context.get("is_split_into_words") or for_text.get("is_split_into_words")
        if are_batches and not words and len(context) != len(text):
            raise Error(f"There are {len(context)} contexts for {len(text)} texts. Pass None for a missing context.")
        encoded: dict[str, Any] = {}
        if context is not None:
            encoded |= {_CONTEXT + key: rows for key, rows in self._encode_context(context, for_context).items()}
        if text is not None:
            encoded |= self.text_tokenizer(text, **for_text)
        return BatchFeature(encoded)

    def pad(
        self,
        encoded_inputs: Features | Mapping[str, Any],
        padding: Any = True,
        max_length: int | None = None,
        return_tensors: str | None = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """Pad a list of encoded pairs, or the output of one batched call, `labels` included.

        A pair with no context keeps its row, all padding and masked out, so that contexts and texts line up.
        """
        features = _as_features(encoded_inputs)
        require_features(features)
        for_context, for_text = _split_options({"padding": padding, "max_length": max_length, **kwargs})
        keys = dict.fromkeys(chain.from_iterable(features))
        contexts = {
            key.removeprefix(_CONTEXT): _context_column(features, key) for key in keys if key.startswith(_CONTEXT)
        }
        texts = {key: column(features, key) for key in keys if not key.startswith(_CONTEXT)}
        streams = (self.context_tokenizer, contexts, _CONTEXT, for_context), (self.text_tokenizer, texts, "", for_text)

        padded: dict[str, Any] = {}
        for tokenizer, columns, prefix, options in streams:
            for option in options:
                require_one_of("An option of pad", option, _PAD_OPTIONS)
            options.pop("verbose", None)
            if columns:
                kind = return_tensors or _tensor_type_of(columns.get("input_ids", []))
                columns = {key: list(map(_without_batch_axis, rows)) for key, rows in columns.items()}
                padded |= pad_stream(tokenizer, columns, prefix, return_tensors=kind, **options)
        return BatchFeature(padded)

    def batch_decode(self, *args: Any, **kwargs: Any) -> list[str]:
        return self.text_tokenizer.batch_decode(*args, **kwargs)

    def decode(self, *args: Any, **kwargs: Any) -> str:
        return self.text_tokenizer.decode(*args, **kwargs)

    @property
    def model_input_names(self) -> list[str]:
        return list(dict.fromkeys([*self.context_tokenizer.model_input_names, *self.text_tokenizer.model_input_names]))

    def _encode_context(self, context: Any, options: dict[str, Any]) -> Mapping[str, Any]:
        if not isinstance(context, list | tuple) or None not in context:
            return self.context_tokenizer(context, **options)
        # An empty text stands in for each missing context, and its special tokens are then blanked.
        encoded = self.context_tokenizer([one or "" for one in context], **{**options, "return_tensors": None})
        is_padded = padding_strategy(options.get("padding", False)) != "do_not_pad"
        missing = [row for row, one in enumerate(context) if one is None]
        for key, fill in fill_values(self.context_tokenizer).items():
            if key in encoded:
                for row in missing:
                    encoded[key][row] = [fill] * len(encoded[key][row]) if is_padded else []
        return encoded.convert_to_tensors(options["return_tensors"])


def _split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    for_context, for_text = options.pop("context_kwargs", {}), options.pop("text_kwargs", {})
    return {**options, **for_context}, {**options, **for_text}


def _as_features(encoded: Features | Mapping[str, Any]) -> Features:
    if not isinstance(encoded, Mapping):
        return encoded
    ids = encoded.get("input_ids", encoded.get("context_input_ids", ()))
    if not len(ids) or isinstance(ids[0], int) or getattr(ids, "ndim", 2) == 1:
        return [encoded]
    if any(len(rows) != len(ids) for rows in encoded.values()):
        sizes = {key: len(rows) for key, rows in encoded.items()}
        raise Error(f"Every key of encoded_inputs needs the same number of rows, but they have {sizes}.")
    return [dict(zip(encoded, row, strict=True)) for row in zip(*encoded.values(), strict=True)]


def _context_column(features: Features, key: str) -> list[Any]:
    return [[] if (row := feature.get(key)) is None else row for feature in features]


def _without_batch_axis(row: Any) -> Any:
    """Turn [1, n] into [n], since one pair that was encoded with `return_tensors` has a batch axis."""
    return row[0] if getattr(row, "ndim", 1) == 2 and len(row) == 1 else row


def _tensor_type_of(rows: list[Any]) -> str | None:
    """Return the `return_tensors` that gives rows back in the type that they came in, as `tokenizer.pad` does."""
    kinds = {type(row).__module__ for row in rows}
    return "pt" if "torch" in kinds else "np" if "numpy" in kinds else None
