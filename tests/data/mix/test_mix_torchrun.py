import json

import pytest

pytest.importorskip("peft")

from lengths import loader
from mixes import contents, datasets
from tiny import torchrun

import plait


@pytest.mark.filterwarnings("ignore:Skipped", "ignore:Noted")
def test_a_killed_job_on_separate_datasets_resumes_on_another_number_of_ranks(tmp_path):
    def steps(world_size):
        files = [tmp_path / f"{world_size}-{rank}.jsonl" for rank in range(world_size)]
        return zip(*(map(json.loads, file.read_text().splitlines()) for file in files), strict=False)

    torchrun("mixed.py", tmp_path, 4, succeeds=False)
    torchrun("mixed.py", tmp_path, ranks=3)
    kept = [*list(steps(2))[:3], *steps(3)]  # the checkpoint is from step 3
    assert all(len({(number, name) for number, name, _ in step}) == 1 for step in kept)

    mixed = plait.mix(datasets(sizes={"large": 40, "long": 9, "tiny": 2}), temperature=3, size=45, separate=True)
    batches = loader(mixed, batch_size=1, seed=42)
    seen = [(name, record, tuple(members)) for step in kept for *_, rows in step for name, record, members in rows]
    assert sorted(seen) == sorted(contents(batches) + contents(batches))
    logs = [json.loads((tmp_path / f"log-{rank}.json").read_text())[0]["rank"] for rank in range(3)]
    assert 0 < logs[0] == logs[1] == logs[2] < 2
