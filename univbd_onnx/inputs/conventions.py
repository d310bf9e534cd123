"""The ways in which people scale pixels for a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from univbd_onnx.core.errors import ScanError
from univbd_onnx.model.classifier import Domain


@dataclass(frozen=True)
class Candidate:
    """A domain, its name, and the flags that ask for it."""

    domain: Domain
    name: str
    flags: str

    def is_near(self, other: "Candidate") -> bool:
        """Whether the two are of one order of size, as 0..1 and -1..1 are, and 0..1 and 0..255 are not."""
        first, second = (each.domain.upper[0] - each.domain.lower[0] for each in (self, other))
        return 1 / 20 < first / second < 20

    def in_bgr(self) -> "Candidate":
        """The same scaling, with the channels in BGR order."""
        if self.domain.bgr or len(self.domain.lower) != 3:
            return self
        flipped = Domain(self.domain.lower[::-1], self.domain.upper[::-1], bgr=True)
        return replace(self, domain=flipped, name=f"{self.name}, BGR", flags=f"{self.flags} --bgr")


def _text(values: Sequence[float]) -> str:
    return " ".join(f"{value:.4g}" for value in values)


def ranged(low: float, high: float, channels: int) -> Candidate:
    """Black and white are the same in every channel."""
    domain = Domain((float(low),) * channels, (float(high),) * channels)
    return Candidate(domain, f"{low:g}..{high:g}", f"--range {low:g} {high:g}")


def standardised(mean: Sequence[float], std: Sequence[float], channels: int, name: str = "") -> Candidate:
    """(pixel / 255 - mean) / std, with one value for each channel or one for all."""
    if len(set(mean)) == len(set(std)) == 1:
        mean, std = list(mean[:1]) * channels, list(std[:1]) * channels
    if len(mean) != channels:
        message = f"The mean and standard deviation have {len(mean)} values, and the model takes {channels} channel(s)."
        raise ScanError("wrong_channels", message, "Give --mean and --std one value for each channel.")
    lower, upper = ((np.array([[0.0], [1.0]]) - mean) / std).tolist()
    flags = f"--mean {_text(mean)} --std {_text(std)}"
    return Candidate(Domain(tuple(lower), tuple(upper)), name or f"mean {_text(mean)}, std {_text(std)}", flags)


def described(domain: Domain, channels: int) -> Candidate:
    """A domain that was stated by its bounds, for one channel or for all."""
    lower, upper = (np.array(bound[::-1] if domain.bgr else bound) for bound in (domain.lower, domain.upper))
    if np.ptp(lower) == np.ptp(upper) == 0:
        candidate = ranged(round(lower[0], 6), round(upper[0], 6), channels)
    else:
        candidate = standardised((-lower / (upper - lower)).tolist(), (1 / (upper - lower)).tolist(), channels)
    return candidate.in_bgr() if domain.bgr else candidate


CAFFE = standardised((0.485, 0.458, 0.408), (1 / 255,) * 3, 3, "0..255 minus the ImageNet mean").in_bgr()


def usual(channels: int) -> list[Candidate]:
    """The domains that nearly all published classifiers use."""
    plain = [ranged(0, 1, channels), ranged(0, 255, channels), ranged(-1, 1, channels)]
    if channels == 3:
        return [*plain, standardised((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 3, "ImageNet mean and std"), CAFFE]
    photographs = standardised([0.449], [0.226], channels, "ImageNet mean and std")
    return [*plain, photographs, standardised([0.1307], [0.3081], channels, "MNIST mean and std")]


def log_priors(channels: int) -> np.ndarray:
    """How likely each of the usual domains is before the model is seen. These shares are a judgement, not a fit."""
    return np.log([0.4, 0.15, 0.15, 0.25, 0.05] if channels == 3 else [0.6, 0.12, 0.12, 0.04, 0.12])


def is_usual(black: float, white: float) -> bool:
    """Whether networks are trained on pixels with these bounds."""
    span = white - black
    if not span > 0:
        return False
    zero_at = -black / span
    centred = 0.1 < zero_at < 0.65
    if abs(span - 1) < 0.03 or abs(span / 255 - 1) < 0.03:
        return centred or abs(zero_at) < 0.02
    return abs(zero_at - 0.5) < 0.02 if abs(span / 2 - 1) < 0.03 else centred and 2.5 < span < 6
