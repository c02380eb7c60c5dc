"""Whether a model keeps packed sequences apart, and with which layout. torch is imported when the check runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from math import inf
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._core.errors import SpecError, show, suggest
from plait._core.ragged import Array
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.layouts import LayoutSettings, Packed
from plait._encoding.spec import Spec

if TYPE_CHECKING:
    from plait._model.pack_trial import PackComparison, PackTrial

_MOST_SEQUENCES = 6
_MOST_TOKENS_WITH_GRADIENTS = 1024
_WIDEST_WINDOW = 4096
_LONG_SEQUENCE = 300  # Falcon's ALiBi counts a pack's columns in bfloat16, which is exact up to 256
_PAD = "Use layout='padded', and plait.compact(model) to skip the padding."


@dataclass(frozen=True, repr=False)
class PackingCheck:
    """A verdict: true if each packed sequence gets the outputs that it gets alone. Its text says what to change.

    Attributes:
        difference: The largest relative difference of a sequence's outputs; infinite if the model took no pack.
        options: The stream options that work, such as `{"layout": Packed(mask="full")}`. Empty if it matches.
    """

    matches: bool
    difference: float
    options: Mapping[str, Any]
    message: str

    def __bool__(self) -> bool:
        return self.matches

    def __repr__(self) -> str:
        return self.message


def check_packing(
    model: Any,
    spec: Spec,
    records: Iterable[Mapping[str, Any]] | None = None,
    *,
    stream: str | None = None,
    tables: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
) -> PackingCheck:
    """Run a few sequences packed and alone on `model`, and say whether their outputs match.

        check = plait.check_packing(model, spec)
        if not check:
            raise SystemExit(check)  # "... It matches with layout=plait.Packed(mask='full')."

    The model runs without dropout, and is left as it was.

    Args:
        model: A torch module that takes the stream's keys, and gives logits or hidden states for each token.
        spec: A padded stream in it is checked as if it had `layout="packed"`.
        records: The first few give the sequences. By default these are seeded random tokens.
        stream: The stream that the model reads, such as "passages.text". By default the main one, or else the first
            that is packed.
        tables: As for `spec.collate`.
        tolerance: The relative difference that still matches. By default the model's rounding is measured.
    """
    from plait._model.images import why_images_cannot_be_packed
    from plait._model.pack_trial import PackTrial
    from plait._model.ranks import is_distributed
    from plait._model.trials import evaluating

    node = _find_stream(spec, stream)
    name = repr(node.path.replace("/", "."))
    config = getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        problem = "an encoder-decoder's cross-attention reads the whole packed row"
        return PackingCheck(False, inf, {"layout": "padded"}, f"{name} cannot be packed: {problem}. {_PAD}")

    packed = replace(node.layout.packed or Packed(), max_rows=None)
    if node.reads_images and (reason := why_images_cannot_be_packed(model, has_mask=bool(packed.mask))):
        return PackingCheck(False, inf, {"layout": "padded"}, f"{name} cannot be packed with its images: {reason}")
    first = node.layout.first_position
    if first is None:
        first = node.tokenizer.traits.first_position if node.tokenizer else 0
    sequences = _random_sequences(node, config) if records is None else _sequences_of(spec, node, records, tables)
    is_small = sum(len(each["input_ids"]) for each in sequences) <= _MOST_TOKENS_WITH_GRADIENTS
    options: dict[str, Any] = {"layout": "padded"}
    with evaluating(model):
        # A wrapper that keeps ranks in step would take a trial's backward pass for that of a training step.
        trial = PackTrial(model, sequences, gradients=is_small and not is_distributed(model))
        difference, problem = _compare(trial, config, packed, first, node.limit, tolerance)
        if not problem:
            message = f"{name} packs safely: its outputs are within {difference:.0e} of those of each sequence alone."
            return PackingCheck(True, difference, {}, message)
        for candidate, position in _candidates(config, _mask_dtype(model), first):
            layout = replace(candidate, rows=packed.rows)
            is_new = (layout, position) != (packed, first)
            if layout.mask and node.reads_images:
                continue
            if is_new and not _compare(trial, config, layout, position, node.limit, tolerance).problem:
                options["layout"] = replace(layout, max_rows=(node.layout.packed or Packed()).max_rows)
                if position != first:
                    options["first_position"] = position
                break
    return PackingCheck(False, difference, options, f"{name} does not pack safely: {problem}. {_cure(options)}")


def _find_stream(spec: Spec, name: str | None) -> StreamNode:
    streams = spec._compiled.all_streams
    if not streams:
        raise SpecError("The spec has no stream of tokens, so there is nothing to pack.")
    if name is None:
        return max(streams.values(), key=lambda node: (node.where.main, node.layout.packed is not None))
    if name not in streams:
        raise SpecError(f"The spec has no stream {show(name)}. {suggest(name, streams)}.")
    return streams[name]


def _random_sequences(node: StreamNode, config: Any) -> list[dict[str, Array]]:
    """Return seeded sequences. The first outgrows the model's sliding window, and puts the others far into the pack."""
    from plait._model.trials import random_rows

    window = getattr(config, "local_attention", None) or getattr(config, "sliding_window", None)
    longer = _LONG_SEQUENCE
    if window and window <= _WIDEST_WINDOW:
        longer = max(longer, window + 8)
    return [{"input_ids": row} for row in reversed(random_rows(config, longer=longer, limit=node.limit))]


def _sequences_of(
    spec: Spec, node: StreamNode, records: Iterable[Mapping[str, Any]], tables: Mapping[str, Any] | None
) -> list[dict[str, Array]]:
    """Return the stream's first few sequences in the records."""
    main = node.name if node.where.main else None
    one_stream = Spec(spec.fields, main=main, outputs={"stream": node.path.replace("/", ".")}, adapter=spec.adapter)
    sequences = []
    for record in islice(records, _MOST_SEQUENCES):  # one at a time, as all of them may not fit a fixed width
        stream = one_stream.collate([record], epoch=0, tables=tables, return_tensors="np")["stream"]
        if "seq_idx" in stream:
            numbers = stream["seq_idx"]
        else:
            numbers = np.where(stream["attention_mask"], np.arange(len(stream["input_ids"]))[:, None], -1)
        keys = [key for key in ("input_ids", "token_type_ids") if key in stream]
        for number in np.unique(numbers[numbers >= 0]):
            sequences.append({key: stream[key][numbers == number] for key in keys})
    if len(sequences) < 2:
        raise SpecError(
            f"A leak needs two sequences to show, and the records give {len(sequences)}. Pass more, or none."
        )
    return sequences[:_MOST_SEQUENCES]


def _compare(
    trial: PackTrial, config: Any, packed: Packed, first: int, max_length: int | None, tolerance: float | None
) -> PackComparison:
    """Try one layout. Also reject a mask that the config shows to be wrong, where a trial could miss that."""
    from plait._model.anatomy import has_flash_attention, sliding_reach
    from plait._model.pack_trial import PackComparison

    if packed.mask and has_flash_attention(config):  # it would index out of bounds, which on a GPU ends the process
        return PackComparison(inf, "flash attention takes no such mask")
    chunk = getattr(config, "attention_chunk_size", None)
    if packed.mask and chunk is not None and (max_length is None or max_length > chunk):
        return PackComparison(inf, "the mask does not repeat the model's chunks of attention")
    found = trial.compare(LayoutSettings(first_position=first, packed=packed), tolerance=tolerance)
    # In half precision, rounding can hide that a sequence sees too far back into itself.
    reach = sliding_reach(config)
    lacks_window = packed.mask and not packed.window and reach is not None and max(trial.lengths) > reach + 1
    if lacks_window and not found.problem and tolerance is None and trial.alone.is_rough:
        return PackComparison(found.difference, "the mask does not repeat the model's sliding window")
    return found


def _candidates(config: Any, dtype: Any, first: int) -> Iterator[tuple[Packed, int]]:
    """Yield the layouts and first positions that are worth a try, cheapest first."""
    masked = [Packed(mask="full"), Packed(mask="causal")]
    # A pack's mask replaces the model's own, so it must repeat any sliding window.
    if window := getattr(config, "local_attention", None):
        masked.append(Packed(mask="full", window=window // 2))
    if (window := getattr(config, "sliding_window", None)) and window > 1:
        masked.append(Packed(mask="causal", window=window - 1))
    pad_id = getattr(config, "pad_token_id", None)
    after_padding = 2 if pad_id is None else pad_id + 1  # where RoBERTa starts to count
    for layout in (Packed(), *(replace(each, mask_dtype=dtype) for each in masked)):
        for position in dict.fromkeys([first, 0, after_padding]):
            yield layout, position


def _mask_dtype(model: Any) -> str:
    dtype = str(next(each.dtype for each in model.parameters() if each.is_floating_point())).removeprefix("torch.")
    return dtype if dtype in ("float16", "bfloat16") else "float32"


def _cure(options: Mapping[str, Any]) -> str:
    layout = options["layout"]
    if not isinstance(layout, Packed):
        return f"No mask or first position cures that. {_PAD}"
    defaults = vars(Packed())
    given = ", ".join(f"{name}={value!r}" for name, value in vars(layout).items() if value != defaults[name])
    words = f"layout=plait.Packed({given})" if given else "layout='packed'"
    position = f" and first_position={options['first_position']}" if "first_position" in options else ""
    return f"It matches with {words}{position}."
