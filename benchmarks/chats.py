"""From a file of chats to ids and assistant-only labels on disk: `plait.prepare` beside TRL's `SFTTrainer`.

    python benchmarks/chats.py --data kto.json fastchat_dummy_conversation.json glaive_toolcall.json

Each file is written out as JSON Lines in the form that TRL reads, and repeated up to `--records`. Every copy's first
question is numbered, since plait would tokenize a repeated chat only once. Chats with tools get Qwen 2.5's template, on
the same vocabulary. Both ways start every round with an empty cache, and cut nothing. The ratios are to the faster
of TRL's two times.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import datasets
import transformers
import trl
from timing import print_table, race

import plait

WAYS = ["TRL", "TRL, 2 processes", "plait", "plait, 2 processes"]
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def as_message(turn):
    if turn.get("from") == "function_call":
        call = {"type": "function", "function": json.loads(turn["value"])}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"role": ROLES[turn["from"]], "content": turn["value"]} if "from" in turn else turn


def write_chats(source, count, path):
    """Returns whether they have tools."""
    records = json.loads(source.read_text("utf-8"))
    with path.open("w") as file:
        for number, record in enumerate(islice(cycle(records), count)):
            first, *rest = map(as_message, record.get("messages") or record["conversations"])
            chat = {"messages": [first | {"content": f"{number}. {first['content']}"}, *rest]}
            print(json.dumps(chat | ({"tools": record["tools"]} if "tools" in record else {})), file=file)
    return "tools" in records[0]


def trls_trainer(tokenizer, scratch):
    """It swaps the template for one with generation tags. The model is never run."""
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    options = trl.SFTConfig(scratch, assistant_only_loss=True, max_length=None, use_cpu=True, bf16=False, report_to=[])
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    data = datasets.Dataset.from_list([{"messages": chat}])
    return trl.SFTTrainer(
        transformers.LlamaForCausalLM(config), options, train_dataset=data, processing_class=tokenizer
    )


def check_agreement(tokenizer, theirs, ours):
    """TRL also labels the line break after a stop token, which no model generates."""
    line_break, stop = tokenizer.encode("\n")[0], tokenizer.convert_tokens_to_ids("<|im_end|>")
    for row, batch in zip(theirs, plait.Loader(ours, batch_size=1, shuffle=False, return_tensors="np"), strict=True):
        ids = row["input_ids"]
        after_stop = [(before, id) == (stop, line_break) for before, id in zip([None, *ids], ids, strict=False)]
        labels = [-100 if is_after else label for label, is_after in zip(row["labels"], after_stop, strict=True)]
        assert (batch["input_ids"][0].tolist(), batch["labels"][0].tolist()) == (ids, labels), "the rows differ"


def compare(source, args, scratch):
    path, tokenizer = scratch / "chats.jsonl", transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    if write_chats(source, args.records, path):
        tokenizer.chat_template = (Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja").read_text("utf-8")
    tokenizer.model_max_length = int(1e30)
    trainer, results = trls_trainer(tokenizer, scratch), {}

    def with_trl(folder, processes=None):
        trainer.args.dataset_num_proc = processes
        raw = datasets.Dataset.from_json(str(path), cache_dir=folder)
        return trainer._prepare_dataset(raw, tokenizer, trainer.args, False, None, "train")

    def with_plait(folder):
        os.putenv("TOKENIZERS_PARALLELISM", "true")  # the default, which `datasets` leaves switched off after it forks
        return plait.prepare(path, plait.recipes.chat(tokenizer), out=folder)

    def with_plaits_processes(folder):
        os.putenv("TOKENIZERS_PARALLELISM", "false")
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as executor:  # as `datasets` starts its own
            spec = plait.recipes.chat(tokenizer)
            return plait.prepare(path, spec, out=folder, executor=executor, part_records=args.records // 10)

    def cold(way):
        results[way] = ways[way](tempfile.mkdtemp(dir=scratch))

    ways = dict(zip(WAYS, [with_trl, partial(with_trl, processes=2), with_plait, with_plaits_processes], strict=True))
    seconds = race({way: partial(cold, way) for way in ways}, args.rounds)
    for way in WAYS[2:]:
        check_agreement(tokenizer, results["TRL"], results[way])
    tokens = sum(map(len, results["TRL"]["input_ids"])) // args.records
    fastest_peer = min(seconds[way] for way in WAYS[:2])
    cells = (f"{seconds[way]:.1f} s" + f" ({fastest_peer / seconds[way]:.1f}x)" * (way in WAYS[2:]) for way in WAYS)
    return source.name, tokens, *cells


def time_by_turns(tokenizer, rounds):
    spec = plait.recipes.chat(transformers.AutoTokenizer.from_pretrained(tokenizer), max_length=1_000_000)
    calls = {}
    for turns in (100, 1_000, 10_000):
        messages = [{"role": ("user", "assistant")[n % 2], "content": f"This is turn {n}."} for n in range(turns)]
        calls[turns] = partial(spec.collate, [{"messages": messages}], return_tensors="np")
    return [(turns, f"{seconds / turns * 1e6:.0f}") for turns, seconds in race(calls, rounds).items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, nargs="+", required=True, help="JSON with `messages` or `conversations`")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        rows = [compare(source, args, Path(scratch)) for source in args.data]
    print_table(["Chats", "Tokens a chat", *WAYS], rows)
    print_table(["Turns in one chat", "µs a turn"], time_by_turns(args.tokenizer, args.rounds))


if __name__ == "__main__":
    main()
