"""The pieces of a model.

A stack is an innermost transformers model that reads tokens: `LlamaModel`, `BertModel`, or T5's encoder and its
decoder. A head is any transformers model around one, such as `LlamaForCausalLM`. A fusion is a multimodal
model without a head, such as `Gemma3Model`: it embeds the tokens and images, and hands them to its stack.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from plait._core.padding import IGNORED

_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine"}
_PARAMETERS: dict[Callable[..., Any], dict[str, inspect.Parameter]] = {}  # torch.compile warns of `functools.cache`


def stacks_of(model: Module) -> dict[str, Any]:
    """By their names in `model`."""
    inner = transformers_models(model)
    return {
        name: module
        for name, module in inner.items()
        if "input_ids" in parameters_of(module) and not any(is_within(other, name) for other in inner)
    }


def fusions_of(model: Module) -> dict[str, Any]:
    """By the names of their stacks."""
    fusions = {}
    for name in stacks_of(model):
        outer, _, attribute = name.rpartition(".")
        module: Any = model.get_submodule(outer)
        is_backbone = isinstance(module, PreTrainedModel) and module.base_model is module and not module.can_generate()
        if attribute == "language_model" and is_backbone and not module.config.is_encoder_decoder:
            fusions[name] = module
    return fusions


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
    method = type(module).forward
    if method not in _PARAMETERS:
        _PARAMETERS[method] = dict(list(inspect.signature(method).parameters.items())[1:])
    return _PARAMETERS[method]


def predicts_next(head: Any) -> bool:
    """Whether each of its labels is read from the place before."""
    return head.can_generate() and not (head.config.is_encoder_decoder or is_masked_lm(head))


def is_masked_lm(head: Any) -> bool:
    is_masked_xlm = getattr(head.config, "causal", None) is False and head.can_generate()  # one class does both jobs
    return is_masked_xlm or _is_a(head, "MaskedLM")


def reads_padding(head: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether the head's own result may need an output at a masked place."""
    checks = labels_read_padding, pools_padding, _pools_an_empty_row
    return "start_positions" in arguments or any(check(head, arguments) for check in checks)


def _pools_an_empty_row(head: Any, arguments: Mapping[str, Any]) -> bool:
    mask = arguments.get("attention_mask")
    pools = _is_a(head, "SequenceClassification") or _is_a(head, "MultipleChoice")
    return pools and isinstance(mask, Tensor) and not mask.any(-1).all()


def _is_a(module: Module, task: str) -> bool:
    return any(task in kind.__name__ for kind in type(module).__mro__)


def pools_padding(head: Any, arguments: Mapping[str, Any]) -> bool:
    """A decoder's classifier reads each row's last token that is not its padding id, or else the last column."""
    mask, ids = arguments.get("attention_mask"), arguments.get("input_ids")
    is_classifier = _is_a(head, "SequenceClassification")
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


def restarts(positions: Any) -> bool:
    """Whether `position_ids` start again within a row, as a pack's do."""
    return isinstance(positions, Tensor) and positions.ndim == 2 and bool((positions.diff(dim=1) < 1).any())


def is_stock(model: Any) -> bool:
    """Whether its `forward` is that of transformers, or of code that came with the weights."""
    return str(type(model).forward.__module__).startswith(("transformers.", "transformers_modules."))


def is_sharded(model: Module) -> bool:
    """Whether all ranks must call it together: its weights are DeepSpeed's, DTensors, or parts of FSDP's."""
    marks = ("ds_id", "device_mesh", "_fsdp_flattened")
    has_shards = any(hasattr(weight, mark) for weight in model.parameters() for mark in marks)
    return has_shards or any(map(_is_shard_unit, model.modules()))


def gathers_within(module: Module) -> bool:
    """Whether its own `forward` gathers weights from the ranks, as each module's does under ZeRO-3."""
    inner = list(module.modules())[1:]
    return any(map(_is_shard_unit, inner)) or any(hasattr(weight, "ds_id") for weight in module.parameters())


def _is_shard_unit(module: Module) -> bool:
    return type(module).__name__.startswith(("FSDP", "FullySharded"))


def is_distributed(model: Module) -> bool:
    return is_sharded(model) or any(type(module).__name__ in _WRAPPERS for module in model.modules())


def is_compiled(model: Module) -> bool:
    """Whether its own `forward` is, and not only some of its layers'."""
    return "_orig_mod" in model._modules or getattr(model, "_compiled_call_impl", None) is not None


def sliding_reach(config: Any) -> int | None:
    """How far a token sees in the model's sliding layers, if it has any."""
    layers = getattr(config, "layer_types", None)
    if layers and "sliding_attention" not in layers:
        return None
    if window := getattr(config, "local_attention", None):
        return int(window) // 2
    window = getattr(config, "sliding_window", None)
    return window - 1 if isinstance(window, int) and window > 1 else None


def has_flash_attention(config: Any) -> bool:
    return "flash" in str(getattr(config, "_attn_implementation", None))


def input_device(model: Module) -> torch.device:
    """A model that is offloaded keeps its weights on no device, and moves its inputs itself."""
    device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "meta" else device
