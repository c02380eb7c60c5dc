"""The progress bar: on standard error, on a terminal, and only once the work proves long."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from plait._core.errors import visible

PATIENCE = 1.0  # seconds


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function by which any thread reports work done. With no `total`, the bar only shows signs of life."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda size: None
        return

    from rich import progress as rich
    from rich.console import Console

    bar = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn() if total else rich.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(visible(label), total=total)
    timer = threading.Timer(PATIENCE, bar.start)
    timer.start()
    try:
        yield lambda size: bar.advance(task, size)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
