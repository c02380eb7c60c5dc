"""`compact` on a GPU: each kernel against the plain call, and then the time and memory of a step.

    python benchmarks/gpu.py [--toy]

The models have random weights and the batches random tokens, so it needs no network. With --toy, everything is small
enough for a CPU. It exits with 1 if a check fails.
"""

import argparse
import sys

import torch
import transformers
from flash import flash_attention
from on_gpu import checks, timings
from timing import print_table


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true", help="tiny models and batches, on a CPU if there is no GPU")
    args = parser.parse_args()
    if not (args.toy or torch.cuda.is_available()):
        sys.exit("torch finds no GPU. With --toy the script runs on a CPU.")
    transformers.logging.set_verbosity_error()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}\n")

    failures = []
    with flash_attention(device):
        header = ["Model", "Kernel", "Precision", "Layers", "Plain call's error", "compact's error", "Result"]
        print_table(header, checks.rows(device, args.toy, failures))
        print()
        header = ["Step", "Way", "Milliseconds", "Times faster", "Peak MB"]
        print_table(header, timings.rows(device, args.toy, failures))
    if failures:
        sys.exit("\n".join(["", *failures]))


if __name__ == "__main__":
    main()
