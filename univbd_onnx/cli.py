"""The command: arguments, streams and exit status."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from rich.console import Console

from univbd_onnx import __version__, api
from univbd_onnx.errors import brief
from univbd_onnx.options import LAYOUTS, METHODS, Options
from univbd_onnx.report import terminal
from univbd_onnx.report.document import to_json
from univbd_onnx.report.progress import progress
from univbd_onnx.report.triggers import save_triggers
from univbd_onnx.results import ScanResult, exit_status

_STATUSES = "exit status: 0 not detected, 1 suspected, 2 error, 3 inconclusive"
_ERROR, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. A crash is 2, since Python's own 1 would mean a finding."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser = _parser()
    args = parser.parse_args(arguments)
    if not args.paths:
        parser.error("give at least one PATH")
    if args.verbose:
        logging.basicConfig()
        logging.getLogger("univbd_onnx").setLevel(logging.DEBUG)
    try:
        return _run(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        logging.getLogger(__name__).debug("The command failed.", exc_info=error)
        print(f"univbd-onnx: error: {terminal.plain(brief(error)).plain}", file=sys.stderr)
        return _ERROR


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Go on without a reader. rich would exit with 1, which here means a finding."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run(args: argparse.Namespace) -> int:
    settings = {field.name: getattr(args, field.name) for field in fields(Options)}
    Options(**settings)  # fail on bad usage before any work
    console, results = _Console(), list[ScanResult]()
    for path in (model for given in args.paths for model in _models(given)):
        if args.command == "inspect":
            results.append(api.inspect(path, **settings))
        else:
            with progress(path.name) as observer:
                results.append(api.scan(path, progress=observer, **settings))
        if args.format == "text":
            console.line(len(results) > 1)
            terminal.print_result(console, results[-1])
    if not results:
        print("univbd-onnx: inconclusive: no .onnx file was found", file=sys.stderr)
    if args.format == "json":
        sys.stdout.write(to_json(results))
    elif len(results) > 1:
        console.line()
        terminal.print_summary(console, results)
    for report in args.reports:
        report.write_text(to_json(results), encoding="utf-8")
    if args.triggers:
        save_triggers(results, args.triggers)
    return exit_status(results)


def _models(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(found for found in path.rglob("*") if found.suffix.lower() == ".onnx" and not found.is_dir())


class _Numbers(argparse.Action):
    """One number for each channel. A path may follow them."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        numbers: list[float] = []
        with suppress(ValueError):
            numbers.extend(map(float, values))
        setattr(namespace, self.dest, numbers)
        namespace.paths = [*namespace.paths, *map(Path, values[len(numbers) :])]


def _report_path(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() != ".json":
        raise argparse.ArgumentTypeError(f"{text} must end in .json")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    return path


def _parser() -> argparse.ArgumentParser:
    description = "Tell whether an ONNX image classifier has a backdoor."
    parser = argparse.ArgumentParser(prog="univbd-onnx", description=description, epilog=_STATUSES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (
        ("scan", "search models for a backdoor"),
        ("inspect", "show a model's input, classes and checks, and how long a scan would take"),
    ):
        _add_flags(commands.add_parser(name, help=summary, description=summary, epilog=_STATUSES))
    return parser


def _add_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "paths",
        nargs="*",
        action="extend",
        default=[],
        type=Path,
        metavar="PATH",
        help="an .onnx file, or a folder of them",
    )
    add = command.add_argument_group("the model").add_argument
    add("--images", metavar="DIR", help="clean pictures; class subfolders are optional")
    add("--range", nargs=2, type=float, metavar=("LO", "HI"), help="what pixels 0 and 255 become at the input")
    add("--mean", nargs="+", action=_Numbers, metavar="M", help="or: (pixel / 255 - mean) / std, in RGB order")
    add("--std", nargs="+", action=_Numbers, metavar="S")
    add("--bgr", action="store_true", help="the model takes its channels in BGR order")
    add("--shape", nargs=3, type=int, metavar=("C", "H", "W"), help="where the file leaves it open")
    add("--layout", choices=LAYOUTS, help="the order of a flat or ambiguous input")
    add("--output-name", metavar="NAME", help="which output to scan, where several hold class scores")
    add("--labels", metavar="FILE", help="class names, one a line")
    add = command.add_argument_group("the scan").add_argument
    add("--alpha", type=float, default=Options.alpha, help="share of clean models that may be flagged (%(default)s)")
    add("--method", choices=METHODS, default=Options.method, help="univbd is the published procedure, unchanged")
    add("--seed", type=int, default=Options.seed, help="the same seed gives the same numbers (%(default)s)")
    add("--device", default=Options.device, help="auto, cpu, cuda or cuda:N (%(default)s)")
    add = command.add_argument_group("the report").add_argument
    add("--format", choices=("text", "json"), default="text", help="what goes to stdout (%(default)s)")
    add(
        "-o",
        dest="reports",
        action="append",
        default=[],
        type=_report_path,
        metavar="FILE",
        help="also write FILE.json",
    )
    add("--triggers", type=Path, metavar="DIR", help="save each recovered trigger there as a PNG")
    add("--verbose", action="store_true", help="show the traceback of an unexpected failure")
