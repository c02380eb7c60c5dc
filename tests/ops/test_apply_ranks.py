"""Two real processes under DDP. This file is also the script that each of them runs."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from tiny_models import assert_same, loss_and_gradients, padded, tiny

import plait
from plait import ops

pytestmark = pytest.mark.newest

LENGTHS = {
    "different lengths": ([9, 3, 20, 4, 19, 3], [5, 5, 5]),
    "fewer rows than parts": ([7], [2, 9, 4, 11, 6]),
    "no rows": ([3, 8], []),
}
WAYS = {"whole": {"parts": 1}, "checkpointed": {"max_tokens": 24, "checkpoint": True, "unique": True}}
GROUPS = (
    {"sizes": [2, 1], "owner": [0, 0, 1], "role": [0, 1, 0], "key": [10, 11, 12]},
    {"sizes": [2], "owner": [0, 0], "role": [0, 1], "key": [11, 10]},
)


def embedder(model):
    return lambda **part: model(**part).pooler_output


def labelled(rank):
    """The second rank has no labels."""
    stream = padded([9, 3, 20], seed=rank)
    return stream | {"labels": stream["input_ids"].where(stream["attention_mask"] > rank, -100)}


def run_rank(rank, folder):
    torch.distributed.init_process_group(
        "gloo", (folder / "rendezvous").as_uri(), timedelta(seconds=60), world_size=2, rank=rank
    )
    model = tiny("bert")
    wrapped, results = torch.nn.parallel.DistributedDataParallel(model), {}
    compact = torch.nn.parallel.DistributedDataParallel(plait.compact(tiny("bert")))
    for name, lengths in LENGTHS.items():
        vectors = ops.apply(embedder(wrapped), padded(lengths[rank]), parts=4)
        results[name] = loss_and_gradients(model, (vectors @ ops.gather_ranks(vectors).T).logsumexp(1).sum())
        for way, options in WAYS.items():
            vectors = ops.apply(embedder(compact), padded(lengths[rank]), **options)
            loss = (vectors @ ops.gather_ranks(vectors).T).logsumexp(1).sum()
            results[name, way] = loss_and_gradients(compact.module, loss)
    language_model = torch.nn.parallel.DistributedDataParallel(plait.compact(tiny("llama")))
    for _ in range(2):  # DDP complains of a weight that got no gradient only in the next step
        loss = ops.label_log_probs(language_model, labelled(rank)).sum() / 100
        results["labels"] = loss_and_gradients(language_model.module, loss)
    group = {key: torch.tensor(value) for key, value in GROUPS[rank].items()}
    results["targets"] = [part.tolist() for part in ops.in_batch_targets(group, all_ranks=True)]
    torch.save(results, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    processes = [subprocess.Popen([sys.executable, Path(__file__), str(rank), folder], env=env) for rank in (0, 1)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("way", [None, *WAYS])
@pytest.mark.parametrize("name", LENGTHS)
def test_ranks_with_unlike_streams_get_the_gradients_of_one_process(ranks, name, way):
    model = tiny("bert")
    vectors = torch.cat([embedder(model)(**padded(lengths)) for lengths in LENGTHS[name] if lengths])
    expected = loss_and_gradients(model, (vectors @ vectors.T).logsumexp(1).sum() / 2)
    found = [results[(name, way) if way else name] for results in ranks]
    for results in found:
        assert_same(results | {"loss": (found[0]["loss"] + found[1]["loss"]) / 2}, expected)


def test_a_rank_without_labels_keeps_in_step(ranks):
    model = tiny("llama")
    expected = loss_and_gradients(model, -model(**labelled(0)).loss * (8 + 2 + 19) / 200)
    assert_same(ranks[1]["labels"] | {"loss": ranks[0]["labels"]["loss"] / 2}, expected)


def test_targets_point_into_the_passages_of_all_ranks(ranks):
    assert ranks[0]["targets"] == [[0, 2], [[False, False, False, False, True], [False] * 5]]
    assert ranks[1]["targets"] == [[3], [[False, True, False, False, False]]]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
