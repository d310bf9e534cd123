"""The fitted weight of a model's readings as evidence for an input range. `python -m benchmarks.domains` fits it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model.layout import Shape

FIT = Path(__file__).with_name("plausibility.json")
TRIAL_PICTURES = 8


@dataclass(frozen=True)
class Scorer:
    """A network with one hidden layer. It turns readings into nats, of which only the differences mean anything."""

    hidden: Tensor  # (readings + 2, units)
    bias: Tensor
    output: Tensor

    def __call__(self, readings: Mapping[str, Tensor], grey: bool) -> Tensor:
        """Nats (...) from the readings (..., len(NAMES)) on each kind of picture.

        A grey model is judged on whichever of scenes and strokes suits it. A user's pictures count for half.
        """

        def nats(kind: str) -> Tensor:
            context = readings[kind].new_tensor([grey, kind == "strokes"]).expand(*readings[kind].shape[:-1], 2)
            return torch.tanh(torch.cat([readings[kind], context], -1) @ self.hidden + self.bias) @ self.output

        scores = [nats(kind) for kind in readings if kind != "pictures"]
        halves = [torch.stack(scores).logsumexp(0)] if scores else []
        return torch.stack(halves + ([nats("pictures")] if "pictures" in readings else [])).mean(0)


@cache
def fitted() -> Scorer:
    """The scorer that ships with the package."""
    stored = json.loads(FIT.read_text(encoding="utf-8"))
    return Scorer(*(torch.from_numpy(np.array(stored[part], np.float32)) for part in ("hidden", "bias", "output")))


def trial_pictures(shape: Shape) -> dict[str, Tensor]:
    """The synthetic pictures on which a model is read, by kind."""
    if shape[0] != 1:
        return {"scenes": synthetic_pictures(TRIAL_PICTURES, shape, seed=0)}
    both = synthetic_pictures(2 * TRIAL_PICTURES, shape, seed=0)
    return {"scenes": both[::2], "strokes": both[1::2]}
