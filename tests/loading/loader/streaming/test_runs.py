"""Whatever the shards, the options and the ranks, and wherever a run is resumed, each record comes once."""

import pytest
from shards import OneRank, RandomRun


@pytest.mark.parametrize("seed", range(40))
def test_a_random_run_on_one_rank(seed, tmp_path):
    RandomRun(seed, tmp_path).check(OneRank())


def test_random_runs_on_up_to_three_ranks(tmp_path):
    pytest.importorskip("torch")
    from tiny import torchrun

    torchrun("streaming_runs.py", tmp_path, 100, 130, ranks=3)
