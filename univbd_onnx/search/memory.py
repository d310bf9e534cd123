"""How many images go through the model at once."""

import math

import psutil
import torch
from torch import Tensor

from univbd_onnx.model.classifier import Classifier

# A CPU gains nothing from a larger batch. A fixed cap also keeps its numbers the same from run to run.
_CPU_BYTES = 2**29
_CPU_IMAGES, _GPU_IMAGES = 128, 4096


def batch_size(classifier: Classifier) -> int:
    """Images for one forward and backward pass. A power of two, so that it seldom moves with the free memory."""
    if classifier.device.type == "cuda":
        free = torch.cuda.mem_get_info(classifier.device)[0]
        budget, most = free // 4, _GPU_IMAGES  # the eager step and the captured graph each keep their own memory
    else:
        budget, most = min(psutil.virtual_memory().available // 2, _CPU_BYTES), _CPU_IMAGES
    own_state = 10 * 4 * math.prod(classifier.shape)
    fitting: int = budget // (classifier.bytes_per_image + own_state)
    return min(1 << max(fitting.bit_length() - 1, 0), most)


def predict(classifier: Classifier, pixels: Tensor) -> Tensor:
    """Logits (N, K) of any number of pictures (N, C, H, W), without gradients."""
    with torch.no_grad():
        return torch.cat([classifier(part.to(classifier.device)) for part in pixels.split(batch_size(classifier))])
