"""Time and peak memory at a usual size of input and at ten times that, for each shape that input takes.

    python benchmarks/growth.py

Each run is a new process that prepares the input and makes an epoch of batches. It first does so on a tiny input, so
that imports and the tokenizer count for neither size.
"""

import json
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from timing import print_table

import plait
from plait import recipes

BERT, GPT2, CHAT = "google-bert/bert-base-uncased", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "owls hunt at night while rivers freeze and seven quiet boats drift past harbour lights".split()  # noqa: SIM905
rng = random.Random(0)


def prose(words):
    return " ".join(rng.choices(WORDS, k=words))


def chinese(characters):
    return "".join(rng.choices("猫头鹰在夜间捕食河水结冰，。", k=characters))


def saved(folder, records):
    path = folder / "records.jsonl"
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def with_spaces(folder, size):
    return saved(folder, [{"text": prose(size // 6)} for _ in range(4)]), recipes.text(BERT, max_length=512)


def without_spaces(folder, size):
    return saved(folder, [{"text": chinese(size // 3)} for _ in range(4)]), recipes.text(BERT, max_length=512)


def two_slots(folder, size):
    records = [{"text": chinese(size // 3), "other": prose(size // 6)}]
    return saved(folder, records), recipes.text(BERT, pair="{other}", max_length=512)


def in_windows(folder, size):
    return saved(folder, [{"text": chinese(size // 3)}]), recipes.pretraining(GPT2, max_length=1024)


def chats(folder, turns):
    roles = ["user", "assistant"] * (turns // 2)
    records = [{"messages": [{"role": role, "content": prose(30)} for role in roles]} for _ in range(10)]
    return saved(folder, records), recipes.chat(CHAT, max_length=2048)


def groups(folder, members):
    records = [{"query": prose(6), "pos": [prose(40)], "neg": [prose(40) for _ in range(members)]} for _ in range(20)]
    return saved(folder, records), recipes.retrieval(BERT)


def choices(folder, count):
    answers = [f"kind {number}" for number in range(count)]
    records = [{"text": prose(20), "label": rng.choice(answers)} for _ in range(1000)]
    return saved(folder, records), recipes.constrained(GPT2, prompt="{text}:", answers=answers)


def files(folder, count):
    for number in range(count):
        (folder / f"{number}.json").write_text(json.dumps({"text": prose(40)}))
    return folder, recipes.text(BERT)


def parquet(folder, rows):
    column = pa.DictionaryArray.from_arrays([row % 4 for row in range(rows)], [prose(33_000) for _ in range(4)])
    pq.write_table(pa.table({"text": column}), folder / "records.parquet", store_schema=False)
    return folder / "records.parquet", recipes.text(BERT, max_length=512)


SHAPES = [
    ("4 texts with spaces, cut to 512 tokens", with_spaces, 2_500_000, "bytes each"),
    ("4 texts in Chinese, cut to 512 tokens", without_spaces, 2_500_000, "bytes each"),
    ("A pair of long texts, cut to 512 tokens", two_slots, 1_000_000, "bytes each"),
    ("A text in Chinese, all kept in windows", in_windows, 1_000_000, "bytes"),
    ("10 chats, cut to 2,048 tokens", chats, 200, "turns each"),
    ("20 groups", groups, 200, "members each"),
    ("1,000 prompts with allowed answers", choices, 1000, "answers"),
    ("One record a file", files, 2000, "files"),
    ("Parquet that repeats 200 kB texts", parquet, 200, "rows"),
]


def megabytes(figure):
    return int(re.search(rf"{figure}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def run(tiny, source, spec):
    for path in (tiny, source):
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
        before, start = megabytes("VmRSS"), time.perf_counter()
        with tempfile.TemporaryDirectory() as os.environ["PLAIT_CACHE"]:
            data = plait.prepare(path, spec)
            assert sum(len(batch.info.records) for batch in plait.Loader(data, batch_size=16, return_tensors="np"))
    return time.perf_counter() - start, megabytes("VmHWM") - before


def measure(make, size):
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        tiny, (source, spec) = make(Path(small), 24)[0], make(Path(large), size)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
            rounds = [fresh.submit(run, tiny, source, spec).result() for _ in range(3)]
    return [statistics.median(figures) for figures in zip(*rounds, strict=True)]


def row(shape, make, size, unit):
    (seconds, memory), (more_seconds, more_memory) = measure(make, size), measure(make, 10 * size)
    times = f"{seconds:.2f}", f"{more_seconds:.2f}", f"{more_seconds / seconds:.1f}"
    return shape, f"{size:,} {unit}", *times, f"{memory:.0f}", f"{more_memory:.0f}"


if __name__ == "__main__":
    header = ["Input", "Usual size", "Seconds", "At 10×", "Ratio", "Added MB", "At 10×"]
    print_table(header, (row(*shape) for shape in SHAPES))
