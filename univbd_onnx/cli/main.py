"""The command: streams, signals and exit status."""

import argparse
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import fields
from pathlib import Path

from rich.console import Console

from univbd_onnx.batch import sources
from univbd_onnx.batch.policy import Policy, matches, read_policy
from univbd_onnx.batch.run import Plan, Run
from univbd_onnx.batch.workers import log_verbosely
from univbd_onnx.cli import arguments
from univbd_onnx.core.errors import Inconclusive, ScanError, brief
from univbd_onnx.core.options import Options
from univbd_onnx.core.results import EXIT_STATUS, ScanResult, Verdict, exit_status
from univbd_onnx.report import document, terminal
from univbd_onnx.report.progress import Bar
from univbd_onnx.report.saving import ReportFiles, render
from univbd_onnx.report.triggers import save_triggers
from univbd_onnx.report.words import printable

_ERROR, _SIGNALLED = 2, 128


def main(given: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. A crash is 2, since Python's own 1 would mean a finding."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    args = arguments.parse(given)
    if args.verbose:
        log_verbosely()
    try:
        with _ending_like_ctrl_c():
            return _report(args) if args.command == "report" else _scan(args)
    except KeyboardInterrupt as interrupt:
        return _SIGNALLED + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    except Exception as error:
        logging.getLogger(__name__).debug("The command failed.", exc_info=error)
        _say(f"error: {error.message} {error.hint}" if isinstance(error, ScanError) else f"error: {brief(error)}")
        return _ERROR


def _say(text: str) -> None:
    print(f"univbd-onnx: {printable(text)}", file=sys.stderr)


@contextmanager
def _ending_like_ctrl_c() -> Iterator[None]:
    """A CI runner cancels a job with SIGTERM."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
        yield


class _Output(Console):
    """What goes to stdout, and to files."""

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.files, self._args, self._shown = ReportFiles(args.reports), args, False

    def on_broken_pipe(self) -> None:
        """Go on without a reader. rich would exit with 1, which here means a finding."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def show(self, result: ScanResult) -> None:
        if self._args.format == "text":
            self.line(self._shown)
            terminal.print_result(self, result)
            self._shown = True

    def finish(self, results: list[ScanResult]) -> None:
        self.files.write(results)
        if self._args.triggers:
            save_triggers(results, self._args.triggers)
        if self._args.format != "text":
            try:
                print(render(results, self._args.format), end="", flush=True)
            except BrokenPipeError:
                self.on_broken_pipe()
        elif len(results) > 1:
            self.line()
            terminal.print_summary(self, results)


def _scan(args: argparse.Namespace) -> int:
    flags = {field.name: value for field in fields(Options) if (value := getattr(args, field.name)) is not None}
    policy = read_policy(args.config) if args.config else Policy()
    policy.options("", flags)  # fail on bad usage before any work
    limits = {name: getattr(args, name) or getattr(policy, name) for name in ("jobs", "timeout", "cache_dir")}
    output = _Output(args)
    output.files.write([])
    with ExitStack() as stack:
        found = _find(args.paths, policy, stack)
        run = Run(found, policy, flags, Plan(args.command, ray=args.ray, **limits))
        stack.callback(output.finish, run.results)  # also after Ctrl-C
        output.files.write(run.results)
        bar = stack.enter_context(Bar(Path(found[0].name).name if len(found) == 1 else f"{len(found)} models"))
        for result in stack.enter_context(closing(run.carry_out(bar.show))):
            output.files.write_if_due(run.results)
            if result:
                with bar.hidden():
                    output.show(result)
    return exit_status(run.results)


def _find(places: list[str], policy: Policy, downloads: ExitStack) -> list[sources.Source]:
    """Each model once. A place that holds none counts as inconclusive, even if other places do."""
    found: dict[str, sources.Source] = {}
    for place in places:
        if not (here := sources.find(place, policy.wants, downloads)):
            _say(f"inconclusive: no .onnx file was found in {place}")
        found |= {source.name: source for source in here or [sources.nothing_in(place)] * (len(places) > 1)}
    for pattern, _ in policy.overrides:
        if not any(matches(name, pattern) for name in found):
            _say(f"the override {pattern} matches no model")
    return list(found.values())


def _report(args: argparse.Namespace) -> int:
    results = document.merged(result for path in args.paths for result in _saved(Path(path)))
    output = _Output(args)
    for result in results:
        output.show(result)
    output.finish(results)
    unscanned = any(result.verdict is None for result in results)  # from `inspect`, which must not pass a gate
    return exit_status(results) or unscanned * EXIT_STATUS[Verdict.INCONCLUSIVE]


def _saved(path: Path) -> list[ScanResult]:
    try:
        nothing = Inconclusive("no_model", "This report holds no model.", "Scan again.")
        return document.from_json(path.read_bytes()) or [ScanResult.failed(str(path), Options(), nothing)]
    except ValueError as error:
        message = f"{path} is not a JSON report that this version can read: {brief(error)}."
        raise ScanError("bad_report", message, "Make one with `scan -o FILE.json`.") from error
