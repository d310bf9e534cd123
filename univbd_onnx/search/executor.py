"""Running one step many times: traced on every device, and captured as one CUDA graph on a GPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from univbd_onnx.core.errors import brief
from univbd_onnx.model.inference import is_out_of_memory
from univbd_onnx.search.tracing import trace

State = dict[str, Tensor]
_AGREEMENT = 1e-2  # relative; a GPU's sums may come in another order, and a ReLU can then flip


class Executor:
    """Owns a state of fixed shapes, and advances it in place.

    The first step is traced as it runs. The second is a replay which, if `verified`, is compared with an eager step
    from the same state. If they differ, every step from then on is eager, and `fallback` says why.
    """

    def __init__(
        self, step: Callable[[State], State], state: State, replayed: bool = True, verified: bool = True
    ) -> None:
        self.state = {name: tensor.clone() for name, tensor in state.items()}
        self.fallback: str | None = None
        self.steps_run = 0
        self._step, self._tensors = step, list(self.state.values())
        self._replay: Callable[[], object] = partial(self._eager, *self._tensors)
        self._stages = iter([self._trace, self._verify if verified else self._trust] if replayed else [])

    def load(self, state: State) -> None:
        """Start again from another state of the same shapes."""
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    def advance(self) -> None:
        """One step."""
        next(self._stages, self._replay)()
        self.steps_run += 1

    def _eager(self, *tensors: Tensor) -> None:
        state = dict(zip(self.state, tensors, strict=True))
        for name, value in self._step(state).items():
            state[name].copy_(value)

    def _trace(self) -> None:
        self.traced = trace(self._eager, self._tensors)

    def _trust(self) -> None:
        self._replay = _capture(self.traced.forward, self._tensors)
        self._replay()

    def _verify(self) -> None:
        expected = [tensor.clone() for tensor in self._tensors]
        self._eager(*expected)
        self.steps_run += 1
        try:
            replay = _capture(self.traced.forward, self._tensors)
            replay()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            self.fallback = f"the step could not be replayed ({brief(error)})"
        else:
            if all(map(_agree, self._tensors, expected)):
                self._replay = replay
                return
            self.fallback = "the first replay differed from an eager step"
        self.load(dict(zip(self.state, expected, strict=True)))


def _capture(step: Callable[..., None], tensors: list[Tensor]) -> Callable[[], object]:
    """A function that runs the step on these tensors. Making it leaves them unchanged."""
    device = tensors[0].device
    if device.type != "cuda":
        return partial(step, *tensors)
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up on a stream's first use, which no graph may hold
            step(*(tensor.clone() for tensor in tensors))
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # If a capture fails, `torch.cuda.graph` leaves its stream current. The outer context restores the caller's.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, stream=stream):
            step(*tensors)
    return graph.replay


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    replayed, eager = (tensor.float().nan_to_num(0, 0, 0) for tensor in (replayed, eager))
    return bool((replayed - eager).norm() <= _AGREEMENT * eager.norm() + 1e-12)
