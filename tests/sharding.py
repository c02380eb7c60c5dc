"""FSDP in the Trainer on CPU ranks."""

import torch
from accelerate import Accelerator, DistributedType, PartialState

SHARDING = {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}


class ShardingAccelerator(Accelerator):
    """accelerate shards only on GPUs, and would fall back to DDP here."""

    def __init__(self, *args, fsdp_plugin=None, **kwargs):
        super().__init__(*args, fsdp_plugin=fsdp_plugin, **kwargs)
        self.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        self.state.fsdp_plugin = fsdp_plugin


def whole_weights(model):
    return torch.cat([parameter.full_tensor().detach().flatten() for parameter in model.parameters()])
