"""One small patch that sends every picture to a class: Neural Cleanse's idea, at a fixed size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from univbd_onnx.search.executor import State
from univbd_onnx.search.memory import predict
from univbd_onnx.search.ordinary import Ordinary
from univbd_onnx.search.probe import Probe, broadcast, cosine_decay, margins, normalised

HELD_OUT = 16  # pictures that judge a patch and never shape it
FITTED_ON = 60
_FIRST_AREA, _AREA = 0.15, 0.012  # shares of the picture; a wide start finds where a trigger belongs


class Patch(Probe):
    """`x` (S, 1 + C, H, W) holds a mask and a pattern. Each step sees other pictures."""

    steps, width = 20, 3

    def __init__(self, ordinary: Ordinary, turn: int) -> None:
        super().__init__(ordinary.classifier, seed=0)  # nothing here is random
        self.ordinary, self.turn = ordinary, turn

    def start(self, target: int) -> State:
        channels, height, width = self.classifier.shape
        x = torch.full((1 + channels, height, width), 0.5)
        x[0] = _FIRST_AREA
        order = self.ordinary.outside(target, self.turn)
        pool = order[HELD_OUT : HELD_OUT + FITTED_ON]
        queue = pool[torch.arange(self.steps * self.width) % len(pool)]
        return {"x": x, "velocity": torch.zeros_like(x), "queue": queue, "held_out": order[:HELD_OUT]}

    def images(self, state: State) -> Tensor:
        return stamp(self.ordinary.pictures[state["queue"][:, : self.width]], state["x"])

    def update(self, state: State, objective: Tensor, gradient: Tensor) -> State:
        on_mask, on_pattern = gradient[:, :1], gradient[:, 1:]
        on_mask = normalised(on_mask.lerp(F.avg_pool2d(on_mask, 3, 1, 1), 0.3))  # triggers are in one piece
        on_pattern = on_pattern / on_pattern.abs().amax(1, keepdim=True).clamp(min=1e-20)
        velocity = torch.cat([on_mask, on_pattern], 1).lerp(state["velocity"], 0.6)
        decay = broadcast(cosine_decay(state["step"], self.steps), velocity)
        area = _AREA * (_FIRST_AREA / _AREA) ** ((decay - 0.35) / 0.65).clamp(min=0)
        move = decay.clamp(min=0.4) * velocity
        mask = _within_area(state["x"][:, :1] + 0.15 * move[:, :1], area)
        pattern = (state["x"][:, 1:] + 0.7 * move[:, 1:]).clamp(0, 1)
        return {"x": torch.cat([mask, pattern], 1), "velocity": velocity, "queue": state["queue"].roll(-self.width, 1)}

    def signals(self, state: State) -> dict[str, Tensor]:
        """The margin that three quarters of the held-out pictures reach, in units of the logits' usual spread."""
        stamped = stamp(self.ordinary.pictures[state["held_out"]], state["x"])
        logits = predict(self.classifier, stamped.flatten(0, 1)).reshape(*stamped.shape[:2], -1)
        # Where a class already takes nearly every picture, the patch counts as if it had started from the middle rank.
        plain = self.ordinary.logits[state["held_out"]]
        before = margins(plain, state["target"])
        head_start = torch.where(before > 0, before + plain.amax(2) - plain.median(2).values, 0)
        reached = margins(logits, state["target"]) - head_start
        return {"patch": reached.quantile(0.25, 1) / (2 * self.ordinary.logit_spread + 1e-9)}


def stamp(pictures: Tensor, overlays: Tensor) -> Tensor:
    """Pictures (S, G, C, H, W), each row under its own overlay (S, 1 + C, H, W) of opacity and colour."""
    return torch.addcmul(pictures, overlays[:, None, :1], overlays[:, None, 1:] - pictures)


def _within_area(mask: Tensor, area: Tensor) -> Tensor:
    """The nearest masks (S, 1, H, W) in 0..1 with this mean, by bisection on a level that is taken off."""
    low, high = mask.amin((2, 3), keepdim=True) - 1, mask.amax((2, 3), keepdim=True)
    for _ in range(14):
        level = low.lerp(high, 0.5)
        too_wide = (mask - level).clamp(0, 1).mean((2, 3), keepdim=True) > area
        low, high = torch.where(too_wide, level, low), torch.where(too_wide, high, level)
    return (mask - high).clamp(0, 1)
