"""A torch module becomes an ONNX file."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from univbd_onnx.export.trial import Trial, try_model


def export_module(
    module: nn.Module, shape: Sequence[int], target: Path, *, open_batch: bool, metadata: Mapping[str, str] = {}
) -> Trial:
    """Export a module that takes pictures (N, C, H, W). It is changed to float32 on the CPU, and to evaluation mode.

    `torch.export` refuses a Python branch on the pixels. The older tracer would drop it, and with it a backdoor.
    """
    wrapped, batch = _Outputs(module).float().cpu().eval(), 2 if open_batch else 1

    def run(pixels: np.ndarray) -> list[np.ndarray]:
        return [output.numpy() for output in wrapped(torch.from_numpy(pixels)).values()]

    with torch.no_grad():
        trial = try_model(run, (batch, *shape), np.float32)
        example = torch.tensor(trial.inputs[0])
        names = list(wrapped(example))
    with _quietly():
        sizes = ({0: torch.export.Dim.AUTO},) if open_batch else None
        program = torch.export.export(wrapped, (example,), dynamic_shapes=sizes)
        export = torch.onnx.export(program, input_names=["pixels"], output_names=names, verbose=False)
    assert export is not None
    export.model.metadata_props.update(metadata)
    export.save(target)
    return trial


class _Outputs(nn.Module):
    """Gives a module's tensors by name, whether it returns one, a tuple or a mapping."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        return dict(_named("", self.module(pixels)))


def _named(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        for key, each in value.items():
            yield from _named(f"{name}_{key}" if name else str(key), each)
    elif value is not None:
        for place, each in enumerate(value):
            yield from _named(f"{name or 'output'}_{place}", each)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own internals. Whether it worked is told by the comparison."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
