"""A Trainer on a mix of separate datasets, with a loss across ranks: FOLDER [the step at which rank 1 is killed].

Each rank notes what it trains on, in a file named for the world size and the rank.
"""

import json
import os
import signal
import sys
from pathlib import Path

from mixes import contents, datasets
from tiny import arguments, encoder, end_job

import plait
from plait.integrations import Trainer

folder = Path(sys.argv[1])
fatal_step = int(sys.argv[2]) if sys.argv[2:] else None
rank, world_size = os.environ["RANK"], os.environ["WORLD_SIZE"]
mixed = plait.mix(datasets(sizes={"large": 40, "long": 9, "tiny": 2}), temperature=3, size=45, separate=True)


def loss_fn(model, batch):
    if (rank, trainer.state.global_step) == ("1", fatal_step):
        os.kill(os.getpid(), signal.SIGKILL)
    with (folder / f"{world_size}-{rank}.jsonl").open("a") as seen:
        print(json.dumps([trainer.state.global_step, batch.info.datasets[0], contents([batch])]), file=seen)
    vectors = model(batch["a"]["input_ids"] % 1000, batch["a"]["attention_mask"]).pooler_output
    return {"loss": (vectors @ plait.ops.gather_ranks(vectors).T).mean(), "rank": int(rank)}


args = arguments(folder, num_train_epochs=2, save_strategy="steps", save_steps=3, logging_strategy="epoch")
sizes = {"batch_size": {"large": 4, "long": 2, "tiny": 3}}
trainer = Trainer(encoder(), args, train_dataset=mixed, loss_fn=loss_fn, loader_options=sizes)
trainer.train(resume_from_checkpoint=fatal_step is None)
(folder / f"log-{rank}.json").write_text(json.dumps(trainer.state.log_history))
end_job()
