"""The same tasks on a Ray cluster. Each Ray worker runs them in a worker process of ours, which it keeps."""

import logging
import re
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from univbd_onnx import __version__
from univbd_onnx.batch.parcel import Files, Parcel, pictures_of
from univbd_onnx.batch.task import Task
from univbd_onnx.batch.workers import Event, Worker
from univbd_onnx.core.errors import ScanError, brief
from univbd_onnx.core.extras import library
from univbd_onnx.core.results import ScanResult

_RETRIES = 3
_CLIENT_PORT = 10001  # where a head node listens for Ray Client by default


def on_ray(tasks: Sequence[Task], address: str, jobs: int | None, timeout: float | None) -> Iterator[Event | None]:
    """Ray gives each task a core and, unless its device is the CPU, a GPU if the cluster has any."""
    try:
        ray = _connected(address)
    except ScanError as error:
        yield from enumerate(task.failed(error) for task in tasks)
        return
    try:
        remote = ray.remote(num_cpus=1, max_retries=_RETRIES, max_calls=0)(_perform)
        pictures = cache(lambda folder: ray.put(pictures_of(folder)))
        waiting, sent = deque(enumerate(tasks)), dict[Any, int]()
        while waiting or sent:
            resources = ray.cluster_resources()
            # Files wait in the cluster's memory, so only enough are sent to keep it busy.
            while waiting and len(sent) < (jobs or 2 * resources.get("CPU", 0) + 1):
                number, task = waiting.popleft()
                on_gpu = task.options.device != "cpu" and resources.get("GPU", 0) > 0
                try:
                    parcel, folders = Parcel.of(task), {name: pictures(each) for name, each in task.folders.items()}
                    sent[remote.options(num_gpus=int(on_gpu)).remote(parcel, timeout, __version__, **folders)] = number
                except ScanError as error:
                    yield number, task.failed(error)
            for finished in ray.wait(list(sent), timeout=0.5)[0] if sent else ():
                number = sent.pop(finished)
                try:
                    yield number, ray.get(finished)
                except ray.exceptions.RayError as error:
                    cause = brief(getattr(error, "cause", error))
                    hint = f"Check that every node has univbd-onnx {__version__} and enough memory."
                    yield (
                        number,
                        tasks[number].failed(ScanError("cluster_failed", f"Ray gave up on it: {cause}.", hint)),
                    )
            yield None
    finally:
        ray.shutdown()


def _connected(address: str) -> ModuleType:
    """Only a node can join a cluster at HOST:PORT. Any other machine goes through Ray Client on that host."""
    ray = library("ray", "ray")
    if (direct := re.fullmatch(r"([^/]+):\d+", address)) and not _is_node():
        address = f"ray://{direct[1]}:{_CLIENT_PORT}"
    if address.startswith("ray://"):
        library("grpc", "ray")
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray puts in a handler of its own
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except SystemExit as ending:  # from Ray's handler, while it was connecting
            raise KeyboardInterrupt(signal.SIGTERM) from ending
        except Exception as error:
            hint = "From outside the cluster, give ray://HEAD:PORT with the head's --ray-client-server-port."
            raise ScanError("cluster_failed", f"Cannot reach Ray at {address}: {brief(error)}.", hint) from error
    return ray


def _is_node() -> bool:
    return any(process.info["name"] in ("raylet", "raylet.exe") for process in psutil.process_iter(["name"]))


@cache
def _worker(gpus: tuple[int, ...]) -> Worker:
    """A process sees the GPUs that it was started with."""
    return Worker(jobs=None)


def _perform(parcel: Parcel, timeout: float | None, version: str, **pictures: Files) -> ScanResult:
    import ray

    if version != __version__:
        raise RuntimeError(f"a node has version {__version__}")
    worker = _worker(tuple(ray.get_gpu_ids()))
    with tempfile.TemporaryDirectory(prefix="univbd-onnx-") as folder:
        task = parcel.unpacked(Path(folder), pictures)
        result = worker.perform(task, timeout)
        lost = result.reason and result.reason.code == "crashed"
        return worker.perform(task, timeout) if lost else result  # Ray retries only a worker of its own
