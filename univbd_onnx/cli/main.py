"""The command: what it does with its arguments, its signals and its exit status."""

import argparse
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TextIO, cast

from univbd_onnx.batch import sources
from univbd_onnx.batch.folders import Source
from univbd_onnx.batch.policy import Policy, matches, read_policy
from univbd_onnx.batch.run import UNFINISHED, Plan, Run
from univbd_onnx.batch.workers import log_verbosely
from univbd_onnx.cli import arguments
from univbd_onnx.cli.output import Output, say
from univbd_onnx.core.errors import Inconclusive, ScanError, brief
from univbd_onnx.core.options import SETTINGS, Options
from univbd_onnx.core.results import EXIT_STATUS, ScanResult, Verdict, exit_status
from univbd_onnx.report import document
from univbd_onnx.report.progress import Bar
from univbd_onnx.report.streams import Stream

_ERROR, _SIGNALLED = 2, 128
_BAD_USAGE = ScanError("bad_usage", "The command's arguments were not understood.", "Read the error on stderr.")


def main(given: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. A crash is 2, since Python's own 1 would mean a finding."""
    given, stdout = sys.argv[1:] if given is None else given, Stream(sys.stdout)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, Stream(sys.stderr))):
        output = Output(arguments.report_files(given))
        try:
            with _ending_like_ctrl_c():
                status = _command(given, output)
        except KeyboardInterrupt as interrupt:
            output.abandon(UNFINISHED)
            return _SIGNALLED + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
        except Exception as error:
            logging.getLogger(__name__).debug("The command failed.", exc_info=error)
            known = error if isinstance(error, ScanError) else ScanError("run_failed", f"{brief(error)}.", "")
            say(f"error: {known.message} {known.hint}".rstrip())
            output.abandon(known)
            return _ERROR
        if stdout.failure:
            output.lose("stdout", stdout.failure)
        return _ERROR if output.lost and status != EXIT_STATUS[Verdict.SUSPECTED] else status


def _command(given: Sequence[str], output: Output) -> int:
    try:
        args = arguments.parse(given)
    except SystemExit as ending:
        if ending.code:
            output.abandon(_BAD_USAGE)
        raise
    if args.verbose:
        log_verbosely()
    output.abandon(UNFINISHED)  # so that not even a kill leaves an earlier run's report
    return _report(args, output) if args.command == "report" else _scan(args, output)


@contextmanager
def _ending_like_ctrl_c() -> Iterator[None]:
    """A CI runner cancels a job with SIGTERM."""

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, interrupt))
        yield


def _scan(args: argparse.Namespace, output: Output) -> int:
    flags = {name: value for name in SETTINGS if (value := getattr(args, name)) is not None}
    policy = read_policy(args.config) if args.config else Policy()
    if args.own:  # a waiver is a decision about a scan
        policy = replace(policy, waivers={})
    policy.options("", flags)  # fail on bad usage before any work
    limits = {name: getattr(args, name) or getattr(policy, name) for name in ("jobs", "timeout", "cache_dir")}
    with ExitStack() as stack:
        found = _find(args.paths, policy, stack)
        if args.own and len(found) != 1:
            message = f"`{args.command}` takes one model, and was given {len(found)}."
            raise ScanError("bad_usage", message, "Name the model's own file.")
        own = {name: getattr(args, name) for name in args.own}
        run = Run(found, policy, flags, Plan(args.command, own, ray=args.ray, **limits))
        output.begin(args, run.results)
        stack.callback(output.finish, run.results)  # also after Ctrl-C
        title = Path(found[0].name).name if len(found) == 1 else f"{len(found)} models"
        bar = stack.enter_context(Bar(title, args.quiet))
        for result in stack.enter_context(closing(run.carry_out(bar.show))):
            output.save_if_due(run.results)
            if result:
                with bar.hidden():
                    output.show(result)
    return exit_status(run.results)


def _find(places: list[str], policy: Policy, downloads: ExitStack) -> list[Source]:
    """Each model once. A place that holds none counts as inconclusive, even if other places do."""
    found: dict[str, Source] = {}
    for place in places:
        if not (here := sources.find(place, policy.wants, downloads)):
            say(f"inconclusive: no model was found in {place}")
        found |= {source.name: source for source in here or [sources.nothing_in(place)] * (len(places) > 1)}
    for pattern, _ in policy.overrides:
        if not any(matches(name, pattern) for name in found):
            say(f"the override {pattern} matches no model")
    return list(found.values())


def _report(args: argparse.Namespace, output: Output) -> int:
    reports = [_saved(Path(path)) for path in args.paths]
    results = document.merged(reports)
    output.started = reports[0].started if len(reports) == 1 else None  # merging does not make results new
    output.begin(args, results)
    for result in results:
        output.show(result)
    output.finish(results)
    unscanned = any(result.verdict is None for result in results)  # `inspect` and `trace` must not pass a gate
    return exit_status(results) or unscanned * EXIT_STATUS[Verdict.INCONCLUSIVE]


def _saved(path: Path) -> document.Report:
    try:
        nothing = Inconclusive("no_model", "This report holds no model.", "Scan again.")
        report = document.read(path.read_bytes())
        return replace(report, models=report.models or [ScanResult.failed(str(path), Options(), nothing)])
    except ValueError as error:
        message = f"{path} is not a JSON report that this version can read: {brief(error)}."
        raise ScanError("bad_report", message, "Make one with `scan -o FILE.json`.") from error
