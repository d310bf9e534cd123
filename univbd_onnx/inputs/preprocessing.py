"""What the nodes before a graph's first learned layer say about its input range."""

import numpy as np
import torch

from univbd_onnx.inputs.conventions import is_usual
from univbd_onnx.model.classifier import Classifier, Domain
from univbd_onnx.model.head import LEARNED
from univbd_onnx.model.network import Network
from univbd_onnx.model.program import Step


def _entry(network: Network) -> Step | None:
    """The first learned layer, or the quantiser before it."""
    return next((step for step in network.program.steps if step.node.op_type in {*LEARNED, "QuantizeLinear"}), None)


def arriving(network: Network, domain: Domain) -> np.ndarray | None:
    """What black, grey and white become there, as their least, median and greatest value (3 shades, 3)."""
    if (step := _entry(network)) is None:
        return None
    classifier, wanted = Classifier(network, domain), (network.program.sources(step)[0],)
    plain = (torch.full((1, *classifier.shape), shade, device=network.device) for shade in (0.0, 0.5, 1.0))
    values = (network.read(classifier.encode(pixels), wanted)[0].float() for pixels in plain)
    return np.array([[float(each.min()), float(each.median()), float(each.max())] for each in values])


def suits_scaling(network: Network, domain: Domain) -> bool:
    """Whether the graph's own scaling turns this domain into one that networks are trained on."""
    if (shades := arriving(network, domain)) is None:
        return False
    black, grey, white = shades[:, 1].tolist()
    return is_usual(black, white) and abs(2 * grey - black - white) < 0.1 * (white - black)


def quantiser_mismatch(network: Network, domain: Domain) -> float:
    """How far black and white land from the ends that an input quantiser was calibrated on, as a share of its span.

    It is 0 without such a quantiser. Calibration fills all levels, half of them (PyTorch's `reduce_range`), or only
    the positive ones (a symmetric int8 quantiser on pixels that are never negative).
    """
    step, constants = _entry(network), network.program.constants
    if step is None or step.node.op_type != "QuantizeLinear" or not constants.keys() >= set(step.inputs[1:]):
        return 0.0
    scale, zero = constants[step.inputs[1]], constants[step.inputs[2]] if len(step.inputs) > 2 else None
    zero = torch.zeros((), dtype=torch.uint8) if zero is None else zero
    shades = arriving(network, domain)
    if shades is None or scale.numel() != 1 or zero.dtype not in (torch.uint8, torch.int8):
        return 0.0
    least, most, zero_at = torch.iinfo(zero.dtype).min, torch.iinfo(zero.dtype).max, int(zero.max())
    levels = [(least, most), (least // 2, most // 2)] + [(zero_at, most)] * (least < zero_at == 0)
    ends = (np.array(levels) - zero_at) * float(scale)
    gaps = np.abs(ends - [shades.min(), shades.max()]).sum(1) / (ends[:, 1] - ends[:, 0])
    return float(np.nan_to_num(gaps.min(), nan=1.0))
