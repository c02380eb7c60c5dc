"""Updates from `micro_batches` under DDP, whose gradients each rank saves: FOLDER."""

import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from architectures import build
from trees import gradient, policy_loss, rollouts

import plait

dist.init_process_group("gloo")
rank, spec = dist.get_rank(), plait.recipes.rollouts(values=["advantage"])
model = torch.nn.parallel.DistributedDataParallel(plait.compact(build("llama")))
found = {"gradients": {}}
for step in range(3):
    try:
        plait.micro_batches(rollouts(10 * rank + step, 4), spec, max_tokens=99)
    except plait.Error as error:
        found["without own"] = str(error)
    dist.barrier()
with suppress(plait.Error):  # the first rank to come may still see only the other's earlier updates
    plait.micro_batches([], spec, max_tokens=99)
dist.barrier()
if rank == 0:  # a call that one rank makes alone neither waits nor upsets the later ones
    plait.micro_batches(rollouts(99, 4), spec, max_tokens=99)
# The number of records, the budget, and how many are rank 0's own, or None if both ranks are given all.
for case in [(20, 45, None), (20, 500, None), (1, 45, None), (20, 45, 17), (20, 45, 1), (20, 45, 0)]:
    count, budget, first = case
    records = rollouts(1, count)
    if first is not None:
        records = records[first:] if rank else records[:first]
    for batch in plait.micro_batches(records, spec, max_tokens=budget, own=first is not None):
        (policy_loss(model, batch) * dist.get_world_size() / batch.info.targets).backward()
    found["gradients"][case] = gradient(model)
try:
    plait.micro_batches([{"input_ids": "text"}] if rank else rollouts(1, 3), spec, max_tokens=45, own=True)
except plait.Error as error:
    found["error"] = str(error)
torch.save(found, Path(sys.argv[1], f"{rank}.pt"))
dist.destroy_process_group()
