"""A tiny language model and data for it, shared by the tests of trainers and the jobs that they launch."""

import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import plait

VOCABULARY = 64


def language_model(dropout=0.0):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0,
        resid_pdrop=dropout, embd_pdrop=0.0, attn_pdrop=0.0,
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(config)


def encoder():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=1000, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.5,
    )  # fmt: skip
    return transformers.BertModel(config)


def t5(**options):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(decoder_start_token_id=0, **sizes, **options))


def nested_loss(model, batch):
    """Return a mean over records, from several calls of the model."""

    def embed(stream):
        return plait.ops.apply(lambda **part: model(**part).pooler_output, stream, parts=2)

    return (embed(batch["a"])[batch["g"]["owner"]] * embed(batch["g"]["text"])).sum() / len(batch["g"]["sizes"])


def sequences(count, seed=0):
    """Make records whose ids start with the record's number. Some have one target and some many."""
    rng = random.Random(seed)
    return [
        {"ids": [number, *(rng.randrange(VOCABULARY) for _ in range(rng.choice([1, 2, 9, rng.randint(1, 20)])))]}
        for number in range(count)
    ]


def language_spec(**layout):
    return plait.Spec({"text": plait.Tokens("ids", aligned={"labels": "ids"}, **layout)}, main="text")


def language_data(folder, count, **layout):
    return plait.prepare(sequences(count), language_spec(**layout), out=Path(folder, f"store-{count}"))


def arguments(folder, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    plain_descent = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0}
    return transformers.TrainingArguments(str(folder), **{**quiet, **plain_descent, **options})


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def after_one_step(rows):
    """Return the weights after one step of plain descent on all rows as one batch."""
    model = language_model()
    model(**language_spec().collate(rows)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return weights(model)


def end_job():
    """Leave a job without finalizing Python, during which gloo's threads sometimes abort the process."""
    torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)


def torchrun(job, *arguments, succeeds=True, ranks=2):
    """Run a script of `jobs` in processes that talk over the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    tests = Path(__file__).parent
    paths = os.pathsep.join([str(tests), str(Path(plait.__file__).parents[1])])
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    done = subprocess.run(
        [
            sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1",
            f"--master-port={port}", "--local-addr=127.0.0.1", tests / "jobs" / job, *map(str, arguments),
        ],
        env={**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    assert (done.returncode == 0) == succeeds, done.stderr
