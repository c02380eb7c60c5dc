"""The other ranks of torch.distributed, and whether a model is spread over them."""

from __future__ import annotations

from torch import distributed
from torch.nn import Module

from plait._model.anatomy import PARALLEL_WRAPPERS


def has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def world_size() -> int:
    return distributed.get_world_size() if has_process_group() else 1


def this_rank() -> int:
    return distributed.get_rank() if has_process_group() else 0


def max_over_ranks(count: int) -> int:
    counts = [count] * world_size()
    if len(counts) > 1:
        distributed.all_gather_object(counts, count)  # which finds the device that the backend needs
    return max(counts)


def is_distributed(model: Module) -> bool:
    return is_sharded(model) or any(type(module).__name__ in PARALLEL_WRAPPERS for module in model.modules())


def is_sharded(model: Module) -> bool:
    """Tell whether all ranks must call the model together, since its weights are DeepSpeed's, FSDP's or DTensors."""
    if any(hasattr(weight, "ds_id") or hasattr(weight, "device_mesh") for weight in model.parameters()):
        return True
    return any(map(_is_fsdp_unit, model.modules())) or _has_flattened_weights(model)


def gathers_weights(module: Module) -> bool:
    """Tell whether the module's `forward` gathers weights from the ranks, as each module's does under ZeRO-3."""
    inner = list(module.modules())[1:]
    return any(map(_is_fsdp_unit, inner)) or any(hasattr(weight, "ds_id") for weight in module.parameters())


def _is_fsdp_unit(module: Module) -> bool:
    return type(module).__name__.startswith(("FSDP", "FullySharded"))


def _has_flattened_weights(model: Module) -> bool:
    """Tell whether FSDP 1 holds the model's weights, which it may do from a wrapper further out."""
    if not has_process_group():
        return False
    from torch.distributed.fsdp._common_utils import _is_fsdp_flattened

    return any(map(_is_fsdp_flattened, model.parameters()))
