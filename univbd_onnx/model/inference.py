"""How many images go through the model at once."""

import math
from collections.abc import Callable
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from univbd_onnx.model.classifier import Classifier

Result = TypeVar("Result")

# A CPU gains nothing from a larger batch. A fixed cap also keeps its numbers the same from run to run.
_CPU_BYTES, _GPU_BYTES = 2**30, 2**33
_CPU_IMAGES, _GPU_IMAGES = 128, 4096


def batch_size(classifier: Classifier) -> int:
    """Images for one forward and backward pass. A power of two, so that it seldom moves with the free memory."""
    if classifier.device.type == "cuda":
        free = torch.cuda.mem_get_info(classifier.device)[0]
        # The eager step and the captured graph each keep their own memory.
        budget, most = min(free // 4, _GPU_BYTES), _GPU_IMAGES
    else:
        budget, most = min(psutil.virtual_memory().available // 2, _CPU_BYTES), _CPU_IMAGES
    own_state = 10 * 4 * math.prod(classifier.shape)
    fitting: int = budget // (classifier.bytes_per_image + own_state)
    return max(min(1 << max(fitting.bit_length() - 1, 0), most), classifier.network.layout.batch)


def is_out_of_memory(error: BaseException) -> bool:
    """torch has an exception of its own for a GPU only."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def halving(size: int, attempt: Callable[[int], Result]) -> tuple[Result, int]:
    """Try a batch of this size, and halve it for as long as memory runs out. Also gives the size that fitted."""
    while True:
        try:
            return attempt(size), size
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
        size //= 2
        torch.cuda.empty_cache()  # outside the handler, whose traceback holds the tensors


def in_batches(classifier: Classifier, function: Callable[[Tensor], Result], pixels: Tensor) -> list[Result]:
    """A function's results for the parts of any number of pictures (N, C, H, W), without gradients."""
    with torch.no_grad():
        return halving(batch_size(classifier), lambda n: [function(p.to(classifier.device)) for p in pixels.split(n)])[
            0
        ]


def predict(classifier: Classifier, pixels: Tensor) -> Tensor:
    """Logits (N, K) of any number of pictures."""
    return torch.cat(in_batches(classifier, classifier, pixels))
