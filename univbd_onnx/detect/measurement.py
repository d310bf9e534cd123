"""Running the signals on some classes of a model."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from univbd_onnx.detect.baseline import HELD_OUT, Baseline, finite
from univbd_onnx.detect.changes import best_edits, fit
from univbd_onnx.detect.readings import readings
from univbd_onnx.detect.signals.signal import Fitted, Found, Listed, Signal
from univbd_onnx.model.inference import batch_size
from univbd_onnx.search.ascent import Meter

Values = dict[str, np.ndarray]  # one number for each class, under the key `signal.reading`


def measure(
    baseline: Baseline, signals: Sequence[Signal], classes: Sequence[int], meter: Meter
) -> tuple[Values, dict[Signal, Found]]:
    """All that the score is made from, and what each signal found for each of these classes."""
    tasks, device = [baseline.task(target) for target in classes], baseline.classifier.device
    targets, held_out = torch.tensor(classes, device=device), torch.stack([task.held_out for task in tasks]).to(device)
    fitted = dict(fit(baseline, [signal for signal in signals if isinstance(signal, Fitted)], tasks, meter))
    edits = {signal: best_edits(baseline, signal, classes) for signal in signals if isinstance(signal, Listed)}
    parts = torch.arange(len(tasks)).split(max(batch_size(baseline.model) // HELD_OUT, 1))

    def changed(signal: Signal) -> Iterator[Tensor]:
        for part in parts:
            pictures = baseline.pictures[held_out[part]]
            if isinstance(signal, Fitted):
                yield signal.apply(pictures, fitted[signal][part])
            elif isinstance(signal, Listed):
                yield torch.stack([edits[signal][n](row) for n, row in zip(part, pictures, strict=True)]).clamp(0, 1)

    values = dict[str, Tensor]()
    for signal in signals:
        read = [readings(baseline, c, held_out[p], targets[p]) for c, p in zip(changed(signal), parts, strict=True)]
        values |= {f"{signal.name}.{name}": torch.cat([each[name] for each in read]) for name in read[0]}
    return {key: finite(each).double().cpu().numpy() for key, each in values.items()}, dict(
        [*fitted.items(), *edits.items()]
    )
