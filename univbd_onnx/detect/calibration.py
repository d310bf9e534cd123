"""The fitted numbers that ship with the package."""

import hashlib
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

import msgspec
import numpy as np

from univbd_onnx.detect import baseline, changes, stand_ins
from univbd_onnx.detect.pairs import all_to_all, one_source
from univbd_onnx.detect.scoring import Null, Score
from univbd_onnx.detect.signals import SIGNALS
from univbd_onnx.detect.training.scoring import GroupScore

FILE = "calibration.json"


@dataclass(frozen=True)
class Calibration:
    """A score for each mode, `images` and `model`, one for groups of training files, and a null for each test."""

    fingerprint: str
    scores: dict[str, Score]
    group_score: GroupScore
    nulls: dict[str, Null]

    def to_json(self) -> bytes:
        encoded = msgspec.json.encode(self, enc_hook=lambda array: np.round(array, 4).tolist())
        return encoded.replace(b',"', b',\n"') + b"\n"


@cache
def calibration() -> Calibration:
    """The shipped calibration, which `benchmarks.calibrate` writes."""

    def as_array(_: type, values: Any) -> np.ndarray:
        return np.array(values, float)

    stored = resources.files(__package__).joinpath(FILE).read_bytes()
    return msgspec.json.decode(stored, type=Calibration, dec_hook=as_array)


def fingerprint() -> str:
    """A digest of the settings that decide what is measured. After it changes, the models must be measured again."""
    signals = [repr(signal).replace(signal.meaning, "") for signal in SIGNALS.values()]
    budgets = changes.BUDGET, all_to_all.BUDGET, one_source.BUDGET, stand_ins.PASSES
    return hashlib.sha256(repr((signals, budgets, baseline.DEPTHS, baseline.HELD_OUT)).encode()).hexdigest()[:16]
