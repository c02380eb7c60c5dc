"""A plain DDP loop that saves at every step and resumes: STORE FOLDER [the step at which rank 1 is killed].

If it is not killed, it then trains once more from the start, and collects.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import plait


def train(data, checkpoint, fatal_step=None):
    torch.manual_seed(0)
    model = torch.nn.EmbeddingBag(1000, 4)
    step = 0
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    loader = plait.Loader(data, max_tokens=250, num_workers=1)
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(json.loads(saved["loader"]))
        step = saved["step"]
    first_step = step
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    while loader.epoch < 2:
        for batch in loader:
            if dist.get_rank() == 1 and step == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            ids = torch.cat([batch["a"]["input_ids"].flatten(), batch["g"]["text"]["input_ids"].flatten()])
            optimizer.zero_grad()
            weight = 0 if batch.info.filler else 1
            (weight * wrapped(ids[None]).sin().sum()).backward()
            optimizer.step()
            step += 1
            if dist.get_rank() == 0:
                states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                torch.save({**states, "loader": json.dumps(loader.state_dict())}, checkpoint)
            dist.barrier()
    return {"weights": model.weight, "first_step": first_step}


dist.init_process_group("gloo")
data, folder = plait.load(sys.argv[1]), Path(sys.argv[2])
found = {
    "resumed": train(data, folder / "killed.pt", *map(int, sys.argv[3:])),
    "whole": train(data, folder / "whole.pt"),
    "firsts": plait.collect(plait.Loader(data, batch_size=1), lambda batch: batch["a"]["input_ids"][:, 0]).stack(),
}
torch.save(found, folder / f"{dist.get_rank()}.pt")
dist.destroy_process_group()
