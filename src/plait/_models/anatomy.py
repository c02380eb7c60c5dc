"""The pieces of a model.

A stack is an innermost transformers model that reads tokens: `LlamaModel`, `BertModel`, or T5's encoder and its
decoder. A head is any transformers model around one, such as `LlamaForCausalLM`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from plait._core.padding import IGNORED

_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine"}


def stacks_of(model: Module) -> dict[str, Any]:
    """By their names in `model`."""
    inner = transformers_models(model)
    return {
        name: module
        for name, module in inner.items()
        if "input_ids" in parameters_of(module) and not any(is_within(other, name) for other in inner)
    }


def transformers_models(model: Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, PreTrainedModel)}


def is_within(name: str, outer: str) -> bool:
    return name != outer and (not outer or name.startswith(f"{outer}."))


def unwrapped(model: Any) -> Any:
    """The transformers model whose outputs `model` hands on unchanged, if there is one: under DDP or PEFT, say."""
    while isinstance(model, Module) and not isinstance(model, PreTrainedModel):
        classes = {kind.__name__ for kind in type(model).__mro__}
        if not classes & {*_WRAPPERS, "PeftModel"}:
            return None
        wrapper: Any = model
        model = wrapper.get_base_model() if "PeftModel" in classes else wrapper.module
    return model if isinstance(model, PreTrainedModel) else None


def is_peft(module: Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)


def parameters_of(module: Module) -> Mapping[str, inspect.Parameter]:
    """Those of its class's `forward`, without `self`."""
    return _parameters(type(module).forward)


@cache
def _parameters(method: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return dict(list(inspect.signature(method).parameters.items())[1:])


def predicts_next(head: Any) -> bool:
    """Whether each of its labels is read from the place before."""
    return head.can_generate() and not (head.config.is_encoder_decoder or is_masked_lm(head))


def is_masked_lm(head: Any) -> bool:
    is_masked_xlm = getattr(head.config, "causal", None) is False and head.can_generate()  # one class does both jobs
    return is_masked_xlm or any("MaskedLM" in kind.__name__ for kind in type(head).__mro__)


def reads_padding(head: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether the head's own result may need an output at a masked place."""
    return "start_positions" in arguments or labels_read_padding(head, arguments) or pools_padding(head, arguments)


def pools_padding(head: Any, arguments: Mapping[str, Any]) -> bool:
    """A decoder's classifier reads each row's last token that is not its padding id, or else the last column."""
    mask, ids = arguments.get("attention_mask"), arguments.get("input_ids")
    is_classifier = any("SequenceClassification" in kind.__name__ for kind in type(head).__mro__)
    if not (is_classifier and hasattr(head, "score") and isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel()):
        return False
    pad_id = getattr(head.config.get_text_config(), "pad_token_id", None)
    if ids is None or pad_id is None or ids.shape != mask.shape:
        return not mask[:, -1].all()
    last = (torch.arange(ids.shape[1], device=ids.device) * (ids != pad_id)).argmax(1, keepdim=True)
    return not mask.gather(1, last.to(mask.device)).all()


def labels_read_padding(head: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether the head's own loss may need an output at a masked place, as for the first label of a left-padded row."""
    mask = arguments.get("decoder_attention_mask" if head.config.is_encoder_decoder else "attention_mask")
    is_shifted = arguments.get("shift_labels") is not None
    labels = arguments.get("shift_labels" if is_shifted else "labels")
    if not (isinstance(mask, Tensor) and isinstance(labels, Tensor)) or labels.shape != mask.shape:
        return False
    masked = mask.to(labels.device) == 0
    if predicts_next(head) and not is_shifted:  # the label's own place counts too, as a few such heads do not shift
        masked[:, 1:] |= masked[:, :-1].clone()
    return bool(((labels != IGNORED) & masked).any())


def is_stock(model: Any) -> bool:
    """Whether its `forward` is that of transformers, or of code that came with the weights."""
    return str(type(model).forward.__module__).startswith(("transformers.", "transformers_modules."))


def is_sharded(model: Module) -> bool:
    """Whether all ranks must call it together: its weights are DeepSpeed's, DTensors, or parts of FSDP's."""
    marks = ("ds_id", "device_mesh", "_fsdp_flattened")
    return any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)


def is_compiled(model: Module) -> bool:
    return hasattr(model, "_orig_mod") or getattr(model, "_compiled_call_impl", None) is not None


def input_device(model: Module) -> torch.device:
    """A model that is offloaded keeps its weights on no device, and moves its inputs itself."""
    device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device
