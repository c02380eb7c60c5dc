"""The peak memory of a call: on the GPU if there is one, and otherwise the process's, which needs Linux."""

import ctypes
import gc
import re
from pathlib import Path

import torch


def with_peak(call, device):
    """The call's result, and the most megabytes that it held on top of what was there."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(), (torch.cuda.max_memory_allocated() - before) / 1e6

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse what an earlier one freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = peak()
    return call(), peak() - before
