"""The settings of a scan."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

METHODS = ("ensemble", "univbd")
EFFORTS = ("default", "thorough")
LAYOUTS = ("NCHW", "NHWC")


@dataclass(frozen=True, kw_only=True)
class Options:
    """One field for each of the command's flags. Raises ValueError for a value that no model could take."""

    images: str | PathLike[str] | None = None
    range: Sequence[float] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bgr: bool = False
    shape: Sequence[int] | None = None
    layout: str | None = None
    output_name: str | None = None
    labels: str | PathLike[str] | Sequence[str] | None = None
    alpha: float = 0.05
    method: str = "ensemble"
    effort: str = "default"
    seed: int = 0
    device: str = "auto"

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
        _require(isinstance(self.seed, int) and self.seed >= 0, "seed must be a whole number, 0 or more")
        _require(bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device)), "device must be auto, cpu, cuda or cuda:N")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
