"""The progress bar."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from univbd_onnx.report.terminal import plain

_LOG_SECONDS = 30


@contextmanager
def progress(name: str) -> Iterator[Callable[[int, int], None]]:
    """An observer of passes done and planned. It draws on stderr: a bar on a terminal, and else a line now and then."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    columns = (
        label,
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(compact=True),
        TextColumn("{task.fields[word]}"),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_interactive, redirect_stdout=False
    ) as bar:
        task, logged = bar.add_task(plain(name).plain[-30:], total=None, word="loading"), time.monotonic()

        def observe(done: int, planned: int) -> None:
            nonlocal logged
            bar.update(task, completed=done, total=planned, word="left")
            if not console.is_interactive and time.monotonic() - logged > _LOG_SECONDS:
                logged, left = time.monotonic(), bar.tasks[0].time_remaining
                console.print(plain(f"{name}: {done / planned:.0%}" + (f", {left:.0f} s left" if left else "")))

        yield observe
