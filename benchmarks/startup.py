"""How long `plait inspect` takes on a raw file, the first time and again, and on the store that it gives.

python benchmarks/startup.py --data alpaca.json
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import print_table, race


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "plait", *arguments], stderr=subprocess.DEVNULL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--recipe", default="chat")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    raw = partial(command, "inspect", args.data, "--json", "--recipe", args.recipe, "--tokenizer", args.tokenizer)
    with tempfile.TemporaryDirectory() as os.environ["PLAIT_CACHE"]:
        first = race({"first": raw}, rounds=1)["first"]
        [manifest] = Path(os.environ["PLAIT_CACHE"]).glob("*/manifest.json")
        stored = partial(command, "inspect", manifest.parent, "--json")
        shown, shown_of_store = (json.loads(run()) | {"source": None} for run in (raw, stored))
        assert shown == shown_of_store
        again, on_store = race({"raw": raw, "store": stored}, rounds=5).values()
    figures = [f"{figure:.2f}" for figure in (first, again, on_store, again / on_store)]
    print_table(["Raw file, s", "Again, s", "Its store, s", "Again, of the store's"], [figures])


if __name__ == "__main__":
    main()
