"""From photos of unlike sizes to each chat's exact length: `plait.prepare` beside running the processor on each.

    python benchmarks/images.py

The photos are drawn, and saved as JPEG. No two have the same size, and every seventh is stored on its side, as a phone
does. Each is in one chat of a JSON Lines file. plait hashes every file and writes its store. It runs once, since a
second round would remember the sizes. Making its spec runs the processor on a few probes, which is also shown.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import transformers
from PIL import Image
from timing import print_table

import plait

ORIENTATION = 0x0112


def write_photos(count, longest, folder):
    """Return the file of chats."""
    rng = np.random.default_rng(0)
    sizes = rng.permutation(np.unique(rng.integers(longest // 5, longest, (2 * count, 2)), axis=0))[:count]
    with (folder / "chats.jsonl").open("w") as file:
        for number, (width, height) in enumerate(sizes.tolist()):
            colours = Image.fromarray(rng.integers(0, 256, (height // 16, width // 16, 3), np.uint8))
            exif = Image.Exif()
            exif[ORIENTATION] = 1 if number % 7 else 6
            colours.resize((width, height)).save(folder / f"{number}.jpg", quality=90, exif=exif)
            question = [{"type": "image", "path": str(folder / f"{number}.jpg")}, text(f"What is in photo {number}?")]
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": [text("Colours.")]}]
            print(json.dumps({"messages": messages}), file=file)
    return folder / "chats.jsonl"


def text(words):
    return {"type": "text", "text": words}


def by_the_processor(processor, path):
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    return [len(processor.apply_chat_template(chat, tokenize=True)[0]) for chat in chats]


def by_plait(spec, path):
    return plait.prepare(path, spec, out=tempfile.mkdtemp(dir=path.parent.parent)).lengths("chat").tolist()


def timed(call, *arguments):
    start = time.perf_counter()
    result = call(*arguments)
    return result, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processor", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--photos", type=int, default=600)
    parser.add_argument("--longest", type=int, default=2000, help="the most pixels on a side")
    args = parser.parse_args()

    processor = transformers.AutoProcessor.from_pretrained(args.processor)
    spec, setup = timed(plait.recipes.chat, processor)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "photos")).mkdir()
        path = write_photos(args.photos, args.longest, folder)
        ours, seconds = timed(by_plait, spec, path)
        expected, slow = timed(by_the_processor, processor, path)
    assert ours == expected, "the lengths differ"
    print_table(
        ["Photos", "The processor on each", "plait", "plait, with making the spec"],
        [(args.photos, f"{slow:.1f} s", *(f"{own:.2f} s ({slow / own:.0f}x)" for own in (seconds, seconds + setup)))],
    )


if __name__ == "__main__":
    main()
