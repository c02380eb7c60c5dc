import pytest

torch = pytest.importorskip("torch")

from lengths import loader, prepared, records
from tiny import torchrun


def test_a_killed_job_of_two_ranks_resumes_to_the_same_weights_and_collects_on_both(tmp_path):
    data = prepared(tmp_path, 41)
    fatal_step = len(loader(data, max_tokens=250, rank=0, world_size=2)) + 2
    torchrun("loop.py", data.path, tmp_path, fatal_step, succeeds=False)
    torchrun("loop.py", data.path, tmp_path)
    for rank in (0, 1):
        found = torch.load(tmp_path / f"{rank}.pt")
        assert (found["resumed"]["first_step"], found["whole"]["first_step"]) == (fatal_step, 0)
        assert torch.equal(found["resumed"]["weights"], found["whole"]["weights"])
        assert found["firsts"].tolist() == [row["a"][0] for row in records(41)]
