"""The ascent loop, which every probe and the published procedure share."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from univbd_onnx.core.errors import Inconclusive
from univbd_onnx.model.classifier import HEAVY_BYTES
from univbd_onnx.model.inference import batch_size, halving
from univbd_onnx.search.executor import Executor, State
from univbd_onnx.search.probe import Probe

_BLOCK = 10  # steps between two looks at the device


@dataclass
class Meter:
    """Counts a scan's work, and tells an observer how many planned passes are done."""

    observer: Callable[[int, int], None] | None = None
    planned: int = 0
    done: int = 0
    passes: int = 0  # images really sent forward and backward
    fallbacks: set[str] = field(default_factory=set)

    def report(self, done: int) -> None:
        """Count planned passes as done."""
        self.done += done
        if self.observer:
            self.observer(self.done, max(self.planned, self.done))


def step(probe: Probe, state: State) -> State:
    """One step: forward, backward and update. Returns the entries that change."""
    with torch.enable_grad():
        x = state["x"].detach().requires_grad_()
        objective = probe.objective(state | {"x": x})
        (gradient,) = torch.autograd.grad(objective.sum(), x, materialize_grads=True)
    steepest = torch.maximum(state["steepest"], gradient.flatten(1).abs().amax(1))  # keeps a NaN
    return probe.update(state, objective.detach(), gradient) | {"step": state["step"] + 1, "steepest": steepest}


def ascend(probe: Probe, tasks: Sequence[int], meter: Meter) -> Iterator[State]:
    """Run a probe on these tasks, as many at a time as memory allows, and yield each batch's final state."""
    size, done = tasks_at_once(probe, len(tasks)), 0
    executors: list[Executor] = []  # the one that can be used again, if any

    def run(size: int) -> State:
        chosen = list(tasks[done : done + size])
        state = first_state(probe, chosen + chosen[:1] * (size - len(chosen)))  # a trace has one batch size
        if executors:
            (executor := executors.pop()).load(state)
        else:
            worth_tracing = math.ceil((len(tasks) - done) / size) * probe.steps > _BLOCK
            # A CPU replays the very kernels that were traced, so there a check is made only where it costs little.
            verified = probe.classifier.device.type != "cpu" or probe.classifier.bytes_per_image < HEAVY_BYTES
            executor = Executor(partial(step, probe), state, worth_tracing, verified)
        _climb(executor, probe, len(chosen), meter)
        executors.append(executor)
        return {name: tensor[: len(chosen)].clone() for name, tensor in executor.state.items()}

    while done < len(tasks):
        final, size = halving(size, run)
        done += size
        if broken := final["target"][~final["steepest"].isfinite()].tolist():
            raise Inconclusive(
                "non_finite_gradient",
                f"The gradient for class {broken[0]} is NaN or infinite, so its largest margin cannot be found.",
                "Check the input range, and look for a division, logarithm or exponential that can overflow.",
            )
        yield final


def _climb(executor: Executor, probe: Probe, tasks: int, meter: Meter) -> None:
    steps_before = executor.steps_run
    for number in range(1, probe.steps + 1):
        executor.advance()
        meter.report(tasks * probe.width)
        if number % _BLOCK == 0 and not executor.state["running"].any():
            meter.report(tasks * probe.width * (probe.steps - number))
            break
    meter.passes += (executor.steps_run - steps_before) * len(executor.state["target"]) * probe.width
    meter.fallbacks.update(filter(None, [executor.fallback]))


def tasks_at_once(probe: Probe, tasks: int) -> int:
    """From half of what fits upwards, the largest size that leaves the fewest empty places in the last batch."""
    most = min(max(batch_size(probe.steering) // probe.width, 1), tasks)
    return min(range(most, (most - 1) // 2, -1), key=lambda size: -tasks % size)


def seconds_per_pass(probe: Probe) -> float:
    """The time that one image takes forward and backward, from two eager steps of which the first warms up."""
    classes = tasks_at_once(probe, probe.classifier.classes)
    state = first_state(probe, list(range(classes)))
    for _ in range(2):
        started = time.perf_counter()
        step(probe, state)["steepest"].cpu()
    return (time.perf_counter() - started) / (classes * probe.width)


def first_state(probe: Probe, tasks: list[int]) -> State:
    """The state before the first step, on the classifier's device."""
    starts = [{"target": torch.tensor(task)} | probe.start(task) for task in tasks]
    state = {name: torch.stack([start[name] for start in starts]) for name in starts[0]}
    state |= {"running": torch.ones(len(tasks), dtype=torch.bool), "steepest": torch.zeros(len(tasks))}
    state |= {"step": torch.zeros(len(tasks), dtype=torch.int64)}
    return {name: tensor.to(probe.classifier.device) for name, tensor in state.items()}
