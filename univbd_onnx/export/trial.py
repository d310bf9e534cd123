"""What an exporter hands back, and the inputs on which it tries the source model. Does not import torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from univbd_onnx.core import limits

_RANGES = ((0, 1), (-2, 2), (0, 255))  # the model's own is not known yet
_RUNS_PER_RANGE = 4
_BLOCKS = 7  # along each side of a picture


@dataclass(frozen=True)
class Trial:
    """The source framework's answers, which the export must repeat."""

    inputs: np.ndarray  # (runs, *the input's shape)
    outputs: list[np.ndarray]  # (runs, ...) for each output, in the export's order
    quantised: bool = False  # the source rounds its activations, whether or not the export does
    notes: list[str] = field(default_factory=list)


def try_model(run: Callable[[np.ndarray], Sequence[Any]], dims: Sequence[int], dtype: Any) -> Trial:
    """Run a model on pictures of coloured blocks with some noise, in each of the usual ranges."""
    limits.enforce(math.prod(dims), limits.INPUT_VALUES, "input values")
    rng, pictures = np.random.default_rng(0), []
    blocks = np.ix_(*(np.arange(size) * min(size, _BLOCKS) // size for size in dims))
    for low, high in _RANGES * _RUNS_PER_RANGE:
        if np.dtype(dtype).kind in "iu":
            low, high = (-128, 127) if dtype == np.int8 else (0, 255)
        shades = 0.8 * rng.random([min(size, _BLOCKS) for size in dims])[blocks] + 0.2 * rng.random(dims)
        pictures.append((low + (high - low) * shades).astype(dtype))
    answers = [[np.array(output) for output in run(picture.copy())] for picture in pictures]
    return Trial(np.stack(pictures), [np.stack(each) for each in zip(*answers, strict=True)])
