"""The published search, written plainly in PyTorch. It shares no code with the scanner."""

from collections.abc import Callable

import torch
from torch import Tensor


def published_search(model: Callable[[Tensor], Tensor], starts: Tensor, steps: int = 250) -> tuple[list[float], int]:
    """Each class's largest margin from its noise images (K, 32, C, H, W), and the passes spent."""
    largest, passes = [], 0
    for target, start in enumerate(starts):
        images = start.clone().requires_grad_()
        optimiser = torch.optim.SGD([images], lr=0.005, momentum=0.2, maximize=True)
        previous = None
        for _ in range(steps):
            optimiser.zero_grad()
            total = _margins(model, images, target).sum()
            total.backward()
            optimiser.step()
            passes += len(images)
            if previous is not None and abs(total.item() - previous) < 1e-5 * abs(previous):
                break
            previous = total.item()
        with torch.no_grad():
            largest.append(_margins(model, images, target).max().item())
    return largest, passes


def _margins(model: Callable[[Tensor], Tensor], images: Tensor, target: int) -> Tensor:
    logits = model(images.clamp(0, 1))
    return logits[:, target] - torch.cat([logits[:, :target], logits[:, target + 1 :]], 1).max(1).values
