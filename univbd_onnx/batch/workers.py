"""Worker processes. Each is used again and again, and whatever befalls it costs only the model in hand."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TextIO, cast

from univbd_onnx.batch.startup import keeping_freed_memory, skip_needless_imports
from univbd_onnx.batch.task import Task, load_scanner
from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.results import ScanResult
from univbd_onnx.report.streams import Stream

Event = tuple[int, ScanResult | float]  # a task's number, with its result or the share of it that is done
_TICK = 0.5
_LONGEST_START = 600.0
_SPOILING = {"out_of_memory", "internal_error"}  # after these, a GPU's context or the heap cannot be trusted


def usable_cores() -> int:
    """The cores that this process may use, given its affinity, its container's CPU quota and OMP_NUM_THREADS."""
    import joblib

    cores: int = joblib.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores


class Worker:
    """One process, started when it is first needed and again after it is lost.

    It shares the cores with `jobs` workers in all. With None, it takes one core.
    """

    def __init__(self, jobs: int | None, place: int = 0) -> None:
        self._jobs, self._place = jobs, place
        self._process: multiprocessing.process.BaseProcess | None = None
        self.connection: Connection

    def begin(self, task: Task, timeout: float | None) -> None:
        """The time limit counts from when the process is ready, so start-up is not held against a model."""
        if self._process is None or not self._process.is_alive():
            self.close()
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            verbose = logging.getLogger("univbd_onnx").isEnabledFor(logging.DEBUG)
            self._process = context.Process(target=_serve, args=(theirs, self._jobs, self._place, verbose), daemon=True)
            with keeping_freed_memory():
                self._process.start()
            theirs.close()
        self._task, self._timeout, self._deadline = task, timeout, time.monotonic() + _LONGEST_START
        with suppress(OSError):  # `poll` will find it dead
            self.connection.send(task)

    def poll(self) -> ScanResult | float | None:
        """The result, or the share that is done, if there is news."""
        news = None
        try:
            while not isinstance(news, ScanResult) and self.connection.poll():
                if (news := self.connection.recv()) is None:  # it has begun
                    self._deadline = time.monotonic() + (self._timeout or float("inf"))
        except (EOFError, OSError):
            return self._task.failed(_crashed(self.close(grace=1)))
        if isinstance(news, ScanResult):
            if news.reason and news.reason.code in _SPOILING:
                self.close()
        elif time.monotonic() > self._deadline:
            self.close()
            message = f"The scan was stopped after {self._timeout or _LONGEST_START:g} seconds."
            return self._task.failed(ScanError("timeout", message, "Raise --timeout; `inspect` estimates the time."))
        return news

    def perform(self, task: Task, timeout: float | None) -> ScanResult:
        """Begin a task and wait for its result."""
        self.begin(task, timeout)
        while True:
            wait([self.connection], _TICK)
            if isinstance(news := self.poll(), ScanResult):
                return news

    def close(self, grace: float = 0) -> int | None:
        """End the process, and give its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.join(grace)
        process.kill()
        process.join()
        self.connection.close()
        return process.exitcode


def in_workers(tasks: Sequence[Task], jobs: int, timeout: float | None) -> Iterator[Event | None]:
    """Run tasks on so many workers, which share the cores. Yields None now and then when there is no news."""
    jobs = min(jobs, len(tasks))
    workers = [Worker(jobs, place) for place in range(jobs)]
    waiting, busy = deque(enumerate(tasks)), dict[Worker, int]()

    def feed(worker: Worker) -> None:
        if waiting:
            busy[worker], task = waiting.popleft()
            worker.begin(task, timeout)

    try:
        for worker in workers:
            feed(worker)
        while busy:
            wait([worker.connection for worker in busy], _TICK)
            for worker, number in list(busy.items()):
                if isinstance(news := worker.poll(), ScanResult):
                    del busy[worker]
                    feed(worker)  # first, so that it works while the result is being reported
                yield None if news is None else (number, news)
    finally:
        for worker in workers:
            worker.close()


def _crashed(code: int | None) -> ScanError:
    cause = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code and code < 0 else f"exited with {code}"
    hint = "Memory may have run out: allow more, or use fewer --jobs. If that is not the cause, report this model."
    return ScanError("crashed", f"The process that scanned this model {cause}.", hint)


def _serve(connection: Connection, jobs: int | None, place: int, verbose: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    os.dup2(2, 1)  # stdout belongs to the report
    sys.stderr = cast(TextIO, Stream(sys.stderr))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(OSError):  # when memory runs out, Linux is to end a worker and not the run
        Path("/proc/self/oom_score_adj").write_text("1000")
    if verbose:
        log_verbosely()
    skip_needless_imports()
    load_scanner()  # now, so that no model's time limit pays for it
    import torch

    torch.set_num_threads(max(min(usable_cores() // jobs, torch.get_num_threads()), 1) if jobs else 1)
    if torch.cuda.device_count() > 1:
        torch.cuda.set_device(place % torch.cuda.device_count())
    told = 0.0

    def tell(done: int, planned: int) -> None:
        nonlocal told
        if time.monotonic() - told > _TICK:
            told = time.monotonic()
            connection.send(done / planned)

    with suppress(EOFError, OSError):
        while True:
            task = connection.recv()
            connection.send(None)
            connection.send(task.perform(tell))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def log_verbosely() -> None:
    logging.basicConfig()
    logging.getLogger("univbd_onnx").setLevel(logging.DEBUG)
