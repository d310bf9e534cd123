"""The command's arguments. A setting that is not given is None, so that a policy file can supply it."""

import argparse
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from univbd_onnx import __version__
from univbd_onnx.core.options import MAX_LOSS, SETTINGS, Options
from univbd_onnx.report.saving import FORMATS

_STATUSES = "exit status: 0 not detected, 1 suspected, 2 error, 3 inconclusive"
_OWN_STATUSES = {
    "trace": "exit status: 0 no suspect file, 1 suspect files, 2 error, 3 inconclusive",
    "repair": "exit status: 2 nothing was saved; otherwise the rescan's 0 not detected, 1 suspected, 3 inconclusive",
}


class _Numbers(argparse.Action):
    """One number for each channel. A path may follow them."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        numbers: list[float] = []
        with suppress(ValueError):
            numbers.extend(map(float, values))
        setattr(namespace, self.dest, numbers)
        namespace.paths = [*namespace.paths, *values[len(numbers) :]]


def _report_path(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in FORMATS:
        raise argparse.ArgumentTypeError(f"{text} must end in one of {', '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    return path


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number, 1 or more")
    return int(text)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError("must be a number of seconds above 0")


def report_files(given: Sequence[str]) -> list[Path]:
    """The files that -o names, however wrong the rest is. One that is also named as an input is left out."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("-o", action="append", nargs="?", default=[])
    known, rest = parser.parse_known_args(given)
    inputs = set(map(os.path.realpath, rest))
    paths = [Path(name) for name in known.o if name and os.path.realpath(name) not in inputs]
    return [path for path in paths if path.suffix.lower() in FORMATS]


def parse(given: Sequence[str] | None) -> argparse.Namespace:
    """Exits with 2 on bad usage."""
    description = "Tell whether an ONNX image classifier has a backdoor."
    parser = argparse.ArgumentParser(prog="univbd-onnx", description=description, epilog=_STATUSES)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in (
        ("scan", "search models for a backdoor"),
        ("inspect", "show a model's input, classes and checks, and how long a scan would take"),
        ("trace", "find the training files that look poisoned"),
        ("repair", "write a copy of a model with its backdoor removed"),
        ("report", "merge saved JSON reports, and write them in any format"),
    ):
        command = commands.add_parser(
            name, help=summary, description=summary, epilog=_OWN_STATUSES.get(name, _STATUSES)
        )
        if name == "report":
            command.add_argument("paths", nargs="+", metavar="REPORT.json")
        elif name in _OWN_STATUSES:
            _add_follow_up_flags(command, name)
        else:
            _add_scan_flags(command)
        _add_report_flags(command)
    args = parser.parse_args(given)
    if not args.paths:
        parser.error("give at least one PATH")
    return args


def _add_scan_flags(command: argparse.ArgumentParser) -> None:
    places = "a model file, a folder, hf://owner/name[@revision], models:/name/version or runs:/id, or a path in one"
    command.add_argument("paths", nargs="*", action="extend", default=[], metavar="PATH", help=places)
    command.set_defaults(own=[])
    _add_settings(command)
    add = command.add_argument_group("many models").add_argument
    add("--config", type=Path, metavar="FILE", help="a TOML policy: settings, overrides and waivers")
    add("--jobs", type=_count, metavar="N", help="models at a time, each in a process of its own (1)")
    add("--timeout", type=_seconds, metavar="SECONDS", help="for each model")
    add("--cache-dir", type=Path, metavar="DIR", help="keep results there, and skip unchanged models")
    add("--ray", metavar="ADDRESS", help="run on a Ray cluster")


def _add_follow_up_flags(command: argparse.ArgumentParser, name: str) -> None:
    """`trace` and `repair` take one model. `own` lists the flags that become keywords of their functions."""
    command.add_argument("paths", nargs="*", action="extend", default=[], metavar="MODEL", help="one model")
    command.add_argument("--target", metavar="CLASS", help="an index or a name (the class that a scan suspects most)")
    command.set_defaults(own=["target"], jobs=None, cache_dir=None, ray=None)
    if name == "repair":
        command.add_argument("--save", type=Path, required=True, metavar="FIXED.onnx", help="where the copy goes")
        limit = "save nothing if the accuracy falls by more than this (%(default)s)"
        command.add_argument("--max-loss", type=float, default=MAX_LOSS, metavar="SHARE", help=limit)
        command.set_defaults(own=["target", "save", "max_loss"])
    command.add_argument("--config", type=Path, metavar="FILE", help="a TOML policy, for its settings")
    command.add_argument("--timeout", type=_seconds, metavar="SECONDS")
    _add_settings(command)


def _add_settings(command: argparse.ArgumentParser) -> None:
    groups = {title: command.add_argument_group(title) for title in dict.fromkeys(s.group for s in SETTINGS.values())}
    for name, setting in SETTINGS.items():
        form: dict[str, Any] = {"nargs": setting.count, "metavar": setting.metavar, "choices": setting.choices}
        if setting.kind is bool:
            form = {"action": "store_true", "default": None}
        else:
            form |= (
                {"action": _Numbers}
                if setting.count == "+"
                else {"type": str if setting.kind is Path else setting.kind}
            )
        default = getattr(Options, name)
        shown = "" if default is None or setting.kind is bool else f" ({default})"
        groups[setting.group].add_argument(f"--{name.replace('_', '-')}", help=setting.help + shown, **form)


def _add_report_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("the report").add_argument
    add("--format", choices=("text", *FORMATS.values()), default="text", help="what goes to stdout (%(default)s)")
    files = "also write a .json, .sarif, .xml (JUnit) or .html file; may be repeated"
    add("-o", dest="reports", action="append", default=[], type=_report_path, metavar="FILE", help=files)
    add("--triggers", type=Path, metavar="DIR", help="save each trigger there, with pictures before and after")
    add("--quiet", action="store_true", help="print only the models that need attention, a line each")
    add("--verbose", action="store_true", help="print every model in full, and the traceback of a failure")
