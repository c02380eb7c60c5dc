"""The CPU time of `plait.prepare` with and without `fast=True`, for pre-training, masking and chats.

    python benchmarks/fast.py --documents bbc_news.jsonl --column article --chats tau_airline.jsonl kto.json

The figures are medians. Rounds after the first find the file's words in both libraries' caches, which `--rounds 1`
avoids. What a process pays only once, such as loading a library, is timed apart on one made-up record. The stores must
be equal.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import tokenizers
import transformers
from timing import print_table

import plait

LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ONE_DOCUMENT = [{"text": "Owls hunt at night."}]
ONE_CHAT = [{"messages": [{"role": "user", "content": "Who hunts?"}, {"role": "assistant", "content": "Owls."}]}]
# ChatML with tool calls. SmolLM2's own template has none, so it would refuse an agent's chats.
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_llama_3_splitting(tokenizer):
    """Keep the vocabulary, since Llama 3's own is gated."""
    backend, steps = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), tokenizers.pre_tokenizers
    backend.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(LLAMA_3), "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.model.ignore_merges = True
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokenizer.eos_token)


def copy_column(paths, column, out):
    """Write one column of some JSON Lines files as `text`, so that no time goes to reading the others."""
    with out.open("w", encoding="utf-8") as file:
        for path in paths:
            lines = path.read_text("utf-8").split("\n")
            for line in filter(None, lines):
                text = line if path.suffix == ".txt" else json.loads(line)[column]
                print(json.dumps({"text": text}, ensure_ascii=False), file=file)
    return out


def copy_chats(paths, out):
    """Write the messages and tools of some JSON or JSON Lines files as one JSON Lines file."""
    with out.open("w", encoding="utf-8") as file:
        for path in paths:
            text = path.read_text("utf-8")
            records = json.loads(text) if path.suffix == ".json" else map(json.loads, filter(None, text.split("\n")))
            for record in records:
                chat = {"messages": record.get("messages") or record["conversations"], "tools": record.get("tools")}
                print(json.dumps(chat, ensure_ascii=False), file=file)
    return out


def cases(args, scratch):
    """Yield each case's name, spec and file, and a record to start up on."""
    load = transformers.AutoTokenizer.from_pretrained
    if args.documents:
        path, gpt2 = copy_column(args.documents, args.column, scratch / "text.jsonl"), load("openai-community/gpt2")
        for name, tokenizer in [("GPT-2", gpt2), ("Llama 3's splitting", with_llama_3_splitting(gpt2))]:
            yield f"Pre-training, {name}", plait.recipes.pretraining(tokenizer, max_length=1024), path, ONE_DOCUMENT
        for name, model in [("BERT", "google-bert/bert-base-uncased"), ("RoBERTa", "FacebookAI/roberta-base")]:
            yield f"Masking, {name}", plait.recipes.masked_lm(load(model)), path, ONE_DOCUMENT
    if args.chats:
        tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
        spec = plait.recipes.chat(tokenizer, max_length=16_384, chat_template=CHAT_TEMPLATE)
        yield "Chats, SmolLM2", spec, copy_chats(args.chats, scratch / "chats.jsonl"), ONE_CHAT


def cpu_seconds(source, spec, out, fast):
    start = time.process_time()
    plait.prepare(source, spec, out=out, fast=fast)
    return time.process_time() - start


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def compare(name, spec, path, one_record, folder, rounds):
    start = {fast: cpu_seconds(one_record, spec, folder / f"start {fast}", fast) for fast in (False, True)}
    runs = {False: [], True: []}
    for number in range(rounds):
        stores = {fast: folder / f"{number} {fast}" for fast in runs}
        for fast, store in stores.items():
            runs[fast].append(cpu_seconds(path, spec, store, fast))
        assert contents(stores[True]) == contents(stores[False]), f"{name}: the stores differ"
    seconds = {fast: statistics.median(runs[fast]) for fast in runs}
    megabytes, speed = path.stat().st_size / 1e6, seconds[False] / seconds[True]
    times = [f"{seconds[False]:.2f}", f"{seconds[True]:.2f}"]
    return name, f"{megabytes:.1f}", *times, f"{speed:.1f}x", f"{start[False]:.2f}", f"{start[True]:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=Path, nargs="+", help="JSON Lines, or .txt with a document a line")
    parser.add_argument("--column", default="text", help="the documents' column in JSON Lines")
    parser.add_argument("--chats", type=Path, nargs="+", help="JSON or JSON Lines with `messages` or `conversations`")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (args.documents or args.chats):
        parser.error("give --documents, --chats or both")

    header = ["Data", "MB", "CPU seconds", "With fast=True", "Speed", "Start, once a process", "More with fast=True"]
    with tempfile.TemporaryDirectory() as scratch:
        rows = (compare(*case, Path(tempfile.mkdtemp(dir=scratch)), args.rounds) for case in cases(args, Path(scratch)))
        print_table(header, rows)


if __name__ == "__main__":
    main()
