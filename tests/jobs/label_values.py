"""Three ranks collect values for each label, and all save them: FOLDER.

The second time, rank 0 stands for another machine: each has its own folder at the path /proc/self/cwd.
"""

import os
import sys
import warnings
from pathlib import Path

import torch.distributed as dist
from lengths import loader
from views import contents, flat_spec, labelled, of_labels, with_teacher

import plait

warnings.simplefilter("ignore")
folder = Path(sys.argv[1])
data = labelled(flat_spec())
wanted = plait.collect(loader(data, batch_size=3, world_size=1), of_labels, per="label")
wanted = contents(data.with_values({"teacher": wanted}, per="label"), world_size=1)

dist.init_process_group("gloo")
assert contents(with_teacher(data).save(folder / "saved"), world_size=1) == wanted

machine = folder / f"machine-{min(dist.get_rank(), 1)}"
machine.mkdir(exist_ok=True)
os.chdir(machine)
os.environ["PLAIT_CACHE"] = "/proc/self/cwd"
taught = with_teacher(data)
assert contents(taught, world_size=1) == wanted
assert len(list(machine.iterdir())) == 3  # a machine has each rank's values once
dist.barrier()

few = data.select([0])  # two ranks get only a filler
assert contents(with_teacher(few), world_size=1) == contents(taught.select([0]), world_size=1)
sums = plait.collect(loader(few, batch_size=1), lambda batch: batch["input_ids"].sum(1)[:, None].repeat(7, 1))
few.with_values({"vector": sums})
dist.destroy_process_group()
