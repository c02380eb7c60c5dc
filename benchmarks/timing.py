"""The stopwatch and the table that the benchmarks share."""

import itertools
import statistics
import time


def race(calls, rounds=7):
    """Median seconds of each call. They take turns, so that a busy moment hits all of them alike."""
    seconds = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(runs) for name, runs in seconds.items()}


def print_table(header, rows):
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
