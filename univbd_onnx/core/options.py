"""The settings of a scan. The flags, the policy file's keys and the library's keywords all come from here."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, TypedDict, get_type_hints

METHODS = ("ensemble", "univbd")
EFFORTS = ("default", "thorough")
LAYOUTS = ("NCHW", "NHWC")
MAX_LOSS = 0.05  # the most accuracy that a repair may cost by default


@dataclass(frozen=True)
class Setting:
    """How a setting is written as a flag and in a policy file."""

    kind: type  # of one value; a Path in a policy file starts from that file's folder
    help: str
    metavar: str | tuple[str, ...] | None = None
    count: int | Literal["+"] | None = None  # for a list of values; "+" is one for each channel
    choices: tuple[str, ...] | None = None
    group: str = "the model"
    inline: bool = False  # a policy may list the lines of the file in place of its path


_File = str | PathLike[str] | None
_Numbers = Sequence[float] | None
_SCAN = "the scan"


@dataclass(frozen=True, kw_only=True)
class Options:
    """One field for each setting. Raises ValueError for a value that no model could take."""

    images: Annotated[_File, Setting(Path, "clean pictures; class subfolders are optional", "DIR")] = None
    data: Annotated[_File, Setting(Path, "the training files, in a subfolder for each class", "DIR")] = None
    range: Annotated[_Numbers, Setting(float, "what pixels 0 and 255 become at the input", ("LO", "HI"), 2)] = None
    mean: Annotated[_Numbers, Setting(float, "or: (pixel / 255 - mean) / std, in RGB order", "M", "+")] = None
    std: Annotated[_Numbers, Setting(float, "goes with --mean", "S", "+")] = None
    bgr: Annotated[bool, Setting(bool, "the model takes its channels in BGR order")] = False
    shape: Annotated[Sequence[int] | None, Setting(int, "where the file leaves it open", ("C", "H", "W"), 3)] = None
    layout: Annotated[str | None, Setting(str, "the order of a flat or ambiguous input", choices=LAYOUTS)] = None
    output_name: Annotated[str | None, Setting(str, "scan only this output", "NAME")] = None
    labels: Annotated[_File | Sequence[str], Setting(Path, "class names, one a line", "FILE", inline=True)] = None
    alpha: Annotated[float, Setting(float, "share of clean models that may be flagged", group=_SCAN)] = 0.05
    method: Annotated[
        str, Setting(str, "univbd is the published procedure, unchanged", choices=METHODS, group=_SCAN)
    ] = "ensemble"
    effort: Annotated[
        str,
        Setting(str, "with --images, thorough also tests each pair of classes", choices=EFFORTS, group=_SCAN),
    ] = "default"
    seed: Annotated[int, Setting(int, "the same seed gives the same numbers", group=_SCAN)] = 0
    device: Annotated[str, Setting(str, "auto, cpu, cuda or cuda:N", group=_SCAN)] = "auto"

    def __post_init__(self) -> None:
        for name in ("range", "mean", "std"):
            values = getattr(self, name)
            _require(values is None or all(map(math.isfinite, values)), f"{name} must be finite numbers")
        if self.range is not None:
            _require(len(self.range) == 2 and self.range[0] < self.range[1], "range must be LO HI, with LO below HI")
            _require(self.mean is None and self.std is None, "give either range, or mean and std, not both")
        _require((self.mean is None) == (self.std is None), "mean and std must be given together")
        if self.mean is not None and self.std is not None:
            _require(len(self.mean) == len(self.std) > 0, "mean and std must have the same number of values")
            _require(min(self.std) > 0, "std must be above 0")
            _require(
                max(map(abs, self.mean)) <= 1 and max(self.std) <= 2,
                "mean and std apply to pixel / 255: divide values that are meant for 0..255 by 255",
            )
        if self.shape is not None:
            _require(len(self.shape) == 3 and min(self.shape) > 0, "shape must be C H W, all above 0")
        _require(self.layout in (None, *LAYOUTS), f"layout must be {' or '.join(LAYOUTS)}")
        _require(0 < self.alpha < 1, "alpha must be between 0 and 1")
        _require(self.method in METHODS, f"method must be {' or '.join(METHODS)}")
        _require(self.effort in EFFORTS, f"effort must be {' or '.join(EFFORTS)}")
        _require(self.effort == "default" or self.method == "ensemble", "effort does not apply to the method univbd")
        _require(
            self.data is None or self.images is not None, "data needs images, as the clean pictures to compare with"
        )
        _require(self.data is None or self.method == "ensemble", "data does not apply to the method univbd")
        _require(isinstance(self.seed, int) and self.seed >= 0, "seed must be a whole number, 0 or more")
        _require(bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device)), "device must be auto, cpu, cuda or cuda:N")


SETTINGS: dict[str, Setting] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}


class Settings(TypedDict, total=False):
    """The fields of `Options` as keywords, for type checkers. Each function names the folders that it takes."""

    range: _Numbers
    mean: _Numbers
    std: _Numbers
    bgr: bool
    shape: Sequence[int] | None
    layout: str | None
    output_name: str | None
    labels: _File | Sequence[str]
    alpha: float
    method: str
    effort: str
    seed: int
    device: str


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
