"""A DDP loop that streams a mix over HTTP and saves at every step: URL FOLDER WEIGHT [the step that kills rank 1]."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from shards import streamed
from torch import distributed

import plait

url, folder, weight = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
fatal_step = int(sys.argv[4]) if len(sys.argv) > 4 else None
distributed.init_process_group("gloo")

web = streamed([f"{url}/web/{path.name}" for path in sorted((folder / "web").iterdir())], slice_bytes=4000)
books = plait.load(f"{url}/books", streaming=True, slice_bytes=4000)
loader = plait.Loader(plait.mix({"web": web, "books": books}, weights={"web": weight, "books": 1}), max_tokens=150)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(8, 2))

checkpoint, steps = folder / "checkpoint.json", []
if checkpoint.exists():
    saved = json.loads(checkpoint.read_text())
    loader.load_state_dict(saved["loader"], changed=True)
    steps = saved["steps"]

for batch in loader:
    if distributed.get_rank() == 1 and len(steps) == fatal_step:
        os.kill(os.getpid(), signal.SIGKILL)
    model(batch["input_ids"]).sum().backward()
    ids = [None] * distributed.get_world_size()
    distributed.all_gather_object(ids, batch["id"].tolist())
    steps.append(ids)
    if distributed.get_rank() == 0:
        (folder / "saving").write_text(json.dumps({"loader": loader.state_dict(), "steps": steps}))
        (folder / "saving").replace(checkpoint)
    distributed.barrier()
distributed.destroy_process_group()
