"""Numbers that tell whether a model's activations look as they do in its own input range.

In its own range a trained layer's channels vary by about 1 around means of a similar size, and different pictures get
different classes. In a wrong one the variation is too large or too small, and fixed offsets outweigh it.
"""

import numpy as np

from univbd_onnx.inputs.activations import Activations

_LAYER_READINGS = ("spread", "offset", "typical_offset", "balance", "between")
NAMES = (
    "logit_spread",
    "logit_offset",
    *(f"{place}_{name}" for place in ("first", "later") for name in _LAYER_READINGS),
    "growth",
    "unevenness",
    "first_bias",
    "layers",
    "classes",
)
_LIMIT = 7.0
_OFFSET_WEIGHT, _SPREAD_WEIGHT, _USUAL_SPREAD = 4.3, 0.9, 0.5


def readings(activations: Activations) -> np.ndarray:
    """One value for each of NAMES, between -7 and 7. Sizes and ratios are natural logarithms."""
    with np.errstate(all="ignore"):
        pairs = zip(activations.means, activations.variances, strict=True)
        channels = [_live_channels(means.astype(float), variances) for means, variances in pairs]
        channels = channels or [_live_channels(activations.logits.astype(float), np.zeros((1, 1)))]
        layers = np.array([_layer(*each) for each in channels])
        sizes = layers[:, 0] + np.logaddexp(0, 2 * layers[:, 1]) / 2
        values = [
            *logit_readings(activations.logits),
            *layers[0],
            *(layers[1:] if len(layers) > 1 else layers).mean(0),
            layers[-1, 0] - layers[0, 0],
            sizes.std(),
            _bias(*channels[0]),
            len(layers) / 4,
            np.log(activations.logits.shape[1]).clip(max=4) - 2,
        ]
    return np.array(np.nan_to_num(values, nan=_LIMIT).clip(-_LIMIT, _LIMIT))


def logit_readings(logits: np.ndarray) -> tuple[float, float]:
    """How much logits (N, K) vary over the pictures, and how far a fixed preference among the classes exceeds that."""
    finite = np.nan_to_num(logits.astype(float), posinf=0, neginf=0)
    centred = finite - finite.mean(1, keepdims=True)
    spread = centred.std(0, ddof=int(len(logits) > 1)).mean() + 1e-9
    return _log(spread), _log((_rms(centred.mean(0)) + 1e-6) / spread)


def naturalness(spread: float, offset: float) -> float:
    """How much logits with these readings look like a model's answers in its own range, in about nats."""
    return -_OFFSET_WEIGHT * offset - _SPREAD_WEIGHT * abs(spread - _USUAL_SPREAD)


def _live_channels(means: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means (N, channels) and overall deviations (channels,), without the channels that training left unused."""
    means = np.nan_to_num(means, posinf=0, neginf=0)
    deviations = np.nan_to_num(np.sqrt(variances.mean(0) + means.var(0)), nan=1e30, posinf=1e30) + 1e-12
    live = deviations >= 0.05 * np.quantile(deviations, 0.9)
    return means[:, live], deviations[live]


def _layer(means: np.ndarray, deviations: np.ndarray) -> list[float]:
    """One value for each of _LAYER_READINGS."""
    spread, offsets = _rms(deviations), means.mean(0)
    return [
        _log(spread),
        _log(_rms(offsets) / spread),
        _log(np.median(np.abs(offsets / deviations))),
        3 * np.tanh(offsets / deviations).mean(),
        _log(_rms(means.std(0)) / spread + 0.02),
    ]


def _bias(means: np.ndarray, deviations: np.ndarray) -> float:
    """The part of the channels' offsets that brighter or darker pictures would not take away."""
    scaled = means / deviations
    offsets = scaled.mean(0)
    brightness = np.linalg.svd(scaled - offsets, full_matrices=False)[2][0]
    basis = np.stack([brightness, np.ones_like(brightness)], 1)
    return _log(_rms(offsets - basis @ np.linalg.lstsq(basis, offsets, rcond=None)[0]) + 0.05)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values).mean()))


def _log(value: float) -> float:
    return float(np.log(np.clip(np.nan_to_num(value, nan=1e6), 1e-6, 1e6)))
