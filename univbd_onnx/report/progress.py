"""The progress bar. It draws on stderr: a bar on a terminal, and else a line now and then."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from univbd_onnx.report.terminal import plain

_LOG_SECONDS = 30


class Bar:
    """A context in which `show` may be called with the share of the work that is done."""

    def __init__(self, name: str, quiet: bool = False) -> None:
        self._name, self._console, self._logged = name, Console(stderr=True, quiet=quiet), time.monotonic()
        words = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[word]}")
        self._bar = Progress(
            *(words[0], BarColumn(), TaskProgressColumn(), TimeRemainingColumn(compact=True), words[1]),
            console=self._console,
            transient=True,
            disable=not self._console.is_interactive,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(plain(name).plain[-30:], total=None, word="loading")

    def __enter__(self) -> "Bar":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def show(self, share: float) -> None:
        self._bar.update(self._task, completed=share, total=1, word="left")
        if not self._console.is_interactive and time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged, left = time.monotonic(), self._bar.tasks[0].time_remaining
            self._console.print(plain(f"{self._name}: {share:.0%}" + (f", {left:.0f} s left" if left else "")))

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Make way for something on stdout."""
        self.__exit__()
        yield
        self.__enter__()
