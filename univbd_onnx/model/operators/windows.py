"""The geometry that convolutions and pools share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    """A sliding window with its defaults and automatic padding worked out, one entry per spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    overhang: list[int]  # how far the last window reaches past the padding, under ceil_mode

    @property
    def reach(self) -> list[int]:
        """Padding and overhang at the end of each axis."""
        return [pad + more for pad, more in zip(self.after, self.overhang, strict=True)]


def window(
    sizes: Sequence[int],
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Window:
    """Resolve a node's attributes for an input with these spatial sizes."""
    rank = len(kernel)
    strides, dilations = list(strides or [1] * rank), list(dilations or [1] * rank)
    pads = list(pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank)
    overhang = [0] * rank
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        span = (kernel[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
            pads[axis], pads[axis + rank] = share_padding(total, auto_pad)
        elif ceil_mode:
            padded = size + pads[axis] + pads[axis + rank]
            last_start = math.ceil((padded - span) / stride) * stride
            if last_start < size + pads[axis]:
                overhang[axis] = last_start + span - padded
    return Window(list(kernel), strides, dilations, pads[:rank], pads[rank:], overhang)


def share_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding before and after. The odd element goes after only under SAME_UPPER."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before
