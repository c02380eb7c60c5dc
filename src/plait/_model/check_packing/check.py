"""The check, the cures that it tries and its verdict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from plait._encoding.layouts import LayoutSettings, Packed
from plait._encoding.spec import Spec

_MOST_WITH_GRADIENTS = 1024  # tokens
_PAD = "Use layout='padded', and plait.compact(model) to skip the padding."


@dataclass(frozen=True, repr=False)
class PackingCheck:
    """True if each packed sequence gets the outputs that it gets alone. As text, it says what to change if not.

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
        stream: Which one the model reads, such as "passages.text". By default the main one, or the first packed one.
        tables: As for `spec.collate`.
        tolerance: The relative difference that still matches. By default the model's rounding is measured.
    """
    from plait._model.anatomy import has_flash_attention, sliding_reach
    from plait._model.check_packing.sequences import find_stream, random_sequences, sequences_of
    from plait._model.pack_trial import Finding, PackTrial
    from plait._model.trials import evaluating

    node = find_stream(spec, stream)
    name, config = repr(node.path.replace("/", ".")), getattr(model, "config", None)
    if getattr(config, "is_encoder_decoder", False):
        problem = "an encoder-decoder's cross-attention reads the whole packed row"
        return PackingCheck(False, float("inf"), {"layout": "padded"}, f"{name} cannot be packed: {problem}. {_PAD}")

    packed = replace(node.layout.packed or Packed(), max_rows=None)
    first = node.layout.first_position
    if first is None:
        first = node.tokenizer.traits.first_position if node.tokenizer else 0
    sequences = random_sequences(node, config) if records is None else sequences_of(spec, node, records, tables)
    reach = sliding_reach(config)
    exceeds_window = reach is not None and max(len(each["input_ids"]) for each in sequences) > reach + 1
    chunk = getattr(config, "attention_chunk_size", None)
    exceeds_chunk = chunk is not None and (node.limit is None or node.limit > chunk)
    with evaluating(model):
        trial = PackTrial(model, sequences, gradients=_can_afford_gradients(model, sequences))

        def compare(packed: Packed, first: int) -> Finding:
            if packed.mask and exceeds_chunk:
                return Finding(False, float("inf"), "the mask does not repeat the model's chunks of attention")
            found = trial.compare(LayoutSettings(first_position=first, packed=packed), tolerance=tolerance)
            # In half precision, rounding can hide that a sequence sees too far back into itself.
            lacks_window = exceeds_window and packed.mask and not packed.window
            if found.matches and tolerance is None and trial.alone.is_rough and lacks_window:
                return Finding(False, found.difference, "the mask does not repeat the model's sliding window")
            return found

        # Flash attention would index such a mask out of bounds, which on a GPU ends the process.
        takes_masks = not has_flash_attention(config)
        if packed.mask and not takes_masks:
            found = Finding(False, float("inf"), "flash attention takes no such mask")
        else:
            found = compare(packed, first)
        if found.matches:
            message = (
                f"{name} packs safely: its outputs are within {found.difference:.0e} of those of each sequence alone."
            )
            return PackingCheck(True, found.difference, {}, message)
        cures = (
            {"layout": other} | ({"first_position": position} if position != first else {})
            for other, position in _other_layouts(config, _mask_dtype(model), packed, first)
            if (takes_masks or not other.mask) and compare(other, position).matches
        )
        options: dict[str, Any] = next(cures, {"layout": "padded"})
    message = f"{name} does not pack safely: {found.problem}. {_cure(options)}"
    if isinstance(options["layout"], Packed) and node.layout.packed:
        options["layout"] = replace(options["layout"], max_rows=node.layout.packed.max_rows)
    return PackingCheck(False, found.difference, options, message)


def _other_layouts(config: Any, dtype: Any, packed: Packed, first: int) -> Iterator[tuple[Packed, int]]:
    """The cheapest first. A mask takes the place of the model's own, so it must repeat any sliding window."""
    masked = [Packed(mask="full"), Packed(mask="causal")]
    if window := getattr(config, "local_attention", None):
        masked.append(Packed(mask="full", window=window // 2))
    if (window := getattr(config, "sliding_window", None)) and window > 1:
        masked.append(Packed(mask="causal", window=window - 1))
    layouts = [Packed(), *(replace(each, mask_dtype=dtype) for each in masked)]
    pad_id = getattr(config, "pad_token_id", None)
    positions = dict.fromkeys([first, 0, 2 if pad_id is None else pad_id + 1])
    return ((other, position) for other in layouts for position in positions if (other, position) != (packed, first))


def _can_afford_gradients(model: Any, sequences: list[dict[str, Any]]) -> bool:
    """A wrapper that keeps ranks in step would take a trial's backward pass for that of a step."""
    from plait._model.anatomy import is_distributed

    return sum(len(each["input_ids"]) for each in sequences) <= _MOST_WITH_GRADIENTS and not is_distributed(model)


def _mask_dtype(model: Any) -> str:
    dtype = str(next(each.dtype for each in model.parameters() if each.is_floating_point())).removeprefix("torch.")
    return dtype if dtype in ("float16", "bfloat16") else "float32"


def _cure(options: Mapping[str, Any]) -> str:
    layout = options["layout"]
    if not isinstance(layout, Packed):
        return f"No mask or first position cures that. {_PAD}"
    window = f", window={layout.window}" if layout.window else ""
    dtype = f", mask_dtype={layout.mask_dtype!r}" if layout.mask_dtype != "float32" else ""
    words = f"layout=plait.Packed(mask={layout.mask!r}{window}{dtype})" if layout.mask else "layout='packed'"
    position = f" and first_position={options['first_position']}" if "first_position" in options else ""
    return f"It matches with {words}{position}."
