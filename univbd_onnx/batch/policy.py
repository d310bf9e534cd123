"""The policy file: settings, overrides by glob, and waivers."""

import tomllib
from dataclasses import dataclass, field
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.options import SETTINGS, Options, Setting
from univbd_onnx.core.results import Waiver
from univbd_onnx.inputs.labels import read_text

_SCALING = {"range", "mean", "std"}  # giving one of these replaces all three


def _written_as(setting: Setting) -> Any:
    one: Any = str if setting.kind is Path else setting.kind
    return list[one] if setting.count else one | list[one] if setting.inline else one


_Settings: Any = msgspec.defstruct(
    "_Settings",
    [(name, _written_as(setting) | None, None) for name, setting in SETTINGS.items()],
    forbid_unknown_fields=True,
    kw_only=True,
)


class _Override(_Settings, kw_only=True):  # type: ignore[misc, call-arg]
    match: str


class _Waiver(Struct, forbid_unknown_fields=True):
    digest: Annotated[str, Meta(pattern="^sha256:[0-9a-f]{64}$")]
    reason: Annotated[str, Meta(pattern=r"\S")]
    expires: date


class _File(_Settings, kw_only=True):  # type: ignore[misc, call-arg]
    jobs: Annotated[int, Meta(ge=1)] | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None
    cache_dir: str | None = None
    exclude: list[str] = msgspec.field(default_factory=list)
    override: list[_Override] = msgspec.field(default_factory=list)
    waiver: list[_Waiver] = msgspec.field(default_factory=list)


@dataclass(frozen=True)
class Policy:
    """With no file, all is at its default."""

    settings: dict[str, Any] = field(default_factory=dict)
    overrides: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    waivers: dict[str, Waiver] = field(default_factory=dict)  # by digest
    jobs: int | None = None
    timeout: float | None = None
    cache_dir: Path | None = None

    def options(self, name: str, flags: dict[str, Any]) -> Options:
        """The file's settings, then each override that matches, then the flags."""
        return _layered(self.settings, *(each for pattern, each in self.overrides if matches(name, pattern)), flags)

    def wants(self, name: str) -> bool:
        return not any(matches(name, pattern) for pattern in self.exclude)


def matches(name: str, pattern: str) -> bool:
    """Whether a glob fits the end of a path, from the start of one of its parts. A star crosses slashes."""
    name, pattern = "/" + name.replace("\\", "/").lstrip("/"), pattern.removeprefix("./").lstrip("/")
    return any(fnmatchcase(name, f"*/{each}") for each in (pattern, pattern.replace("**/", "")))


def read_policy(path: Path) -> Policy:
    """Raises ScanError for anything that it does not understand. Paths in the file start from its folder."""

    def settings(table: Struct) -> dict[str, Any]:
        return {
            name: path.parent / value if setting.kind is Path and isinstance(value, str) else value
            for name, setting in SETTINGS.items()
            if (value := getattr(table, name)) is not None
        }

    try:
        file = msgspec.convert(tomllib.loads(read_text(path, "bad_policy")), _File)
        overrides = [(table.match, settings(table)) for table in file.override]
        for layer in ({}, *(each for _, each in overrides)):
            _layered(settings(file), layer)
    except ValueError as error:
        raise ScanError("bad_policy", f"{path}: {error}.", "docs/gate.md lists the keys.") from error
    by_expiry = sorted(file.waiver, key=lambda each: each.expires)
    waivers = {each.digest: Waiver.today(each.reason, each.expires) for each in by_expiry}
    cache_dir = None if file.cache_dir is None else path.parent / file.cache_dir
    return Policy(settings(file), overrides, file.exclude, waivers, file.jobs, file.timeout, cache_dir)


def _layered(*layers: dict[str, Any]) -> Options:
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = {
            name: value for name, value in merged.items() if not (name in _SCALING and _SCALING & layer.keys())
        } | layer
    return Options(**merged)
