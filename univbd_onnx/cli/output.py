"""Where results go: stdout, report files and trigger pictures. If one fails, the others and the run go on."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console

from univbd_onnx.core.errors import ScanError, brief
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import ScanResult
from univbd_onnx.report import terminal
from univbd_onnx.report.saving import render, save
from univbd_onnx.report.summary import needs_attention
from univbd_onnx.report.text import printable
from univbd_onnx.report.triggers import save_triggers

_WRITING_SHARE = 0.02  # of a run's time


def say(text: str) -> None:
    """Print one line on stderr."""
    print(f"univbd-onnx: {printable(text)}", file=sys.stderr)


class Output:
    """Report files follow the run, so that a kill leaves what was finished and never an earlier run's pass."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.lost = set[str]()  # the destinations that could not be written
        self._files, self._console = files, Console()
        self.started: datetime | None = datetime.now(UTC)
        self._saved: list[ScanResult] | None = None
        self._due, self._shown = 0.0, False

    def abandon(self, error: ScanError) -> None:
        """Record in each file that the run reached no model, unless the files already hold its results."""
        for path in self._files if self._saved is None else ():
            with suppress(OSError):  # a run that goes on says so when it saves
                save([ScanResult.failed(None, Options(), error)], path, self.started)

    def begin(self, args: argparse.Namespace, results: Sequence[ScanResult]) -> None:
        """Take the command's destinations, and save the results as they stand."""
        self._files, self._format, self._triggers = args.reports, args.format, args.triggers
        self._quiet, self._in_full = args.quiet, len(results) == 1 or args.verbose or args.command == "inspect"
        self._save(results)
        self._save_triggers([])

    def show(self, result: ScanResult) -> None:
        """Deliver one finished result."""
        self._save_triggers([result])
        if self._format == "text" and not self._quiet and (self._in_full or needs_attention(result)):
            self._console.line(self._shown)
            terminal.print_result(self._console, result, brief=not self._in_full)
            self._shown = True

    def save_if_due(self, results: Sequence[ScanResult]) -> None:
        """Rewrite the files, unless that would take too much of the run's time."""
        if time.monotonic() >= self._due:
            self._save(results)

    def finish(self, results: Sequence[ScanResult]) -> None:
        """Save the results, and print the document or the summary."""
        self._save(results)
        if self._format != "text":
            sys.stdout.write(render(results, self._format, self.started))
        elif self._quiet:
            terminal.print_lines(self._console, list(filter(needs_attention, results)))
        elif len(results) > 1:
            self._console.line(self._shown)
            terminal.print_summary(self._console, results, brief=not self._in_full)

    def lose(self, destination: str, error: Exception) -> None:
        """Say, once, that a destination cannot be written."""
        if destination not in self.lost:
            say(f"error: cannot write to {destination}: {getattr(error, 'strerror', None) or brief(error)}.")
        self.lost.add(destination)

    def _save(self, results: Sequence[ScanResult]) -> None:
        begun = time.monotonic()
        if self._saved != list(results):
            for path in self._files:
                with self._writing(path):
                    save(results, path, self.started)
            self._saved = list(results)
        self._due = begun + min((time.monotonic() - begun) / _WRITING_SHARE, 2)

    def _save_triggers(self, results: Sequence[ScanResult]) -> None:
        if self._triggers:
            with self._writing(self._triggers):
                save_triggers(results, self._triggers)

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self.lose(str(path), error)
