"""The script behind `make test-gpu`, at toy size."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
SCRIPT = Path(__file__).parents[3] / "benchmarks" / "gpu.py"


@pytest.mark.newest
def test_every_kernel_passes_and_every_way_is_timed():
    done = subprocess.run([sys.executable, SCRIPT, "--toy"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for kernel in ("sdpa", "flash", "eager"):
        assert f"| qwen3_5_text | {kernel} | bf16 |" in done.stdout
    for way in ("padded, SDPA", "packed, flash", "compact, flash, at labels"):
        assert f"| {way} |" in done.stdout
