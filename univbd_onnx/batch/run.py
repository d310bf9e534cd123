"""One run over many models. At every moment each of them has a result, if only that it is not finished."""

import logging
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from univbd_onnx.batch.cache import Cache, Key
from univbd_onnx.batch.cluster import on_ray
from univbd_onnx.batch.folders import Source
from univbd_onnx.batch.policy import Policy
from univbd_onnx.batch.task import Task
from univbd_onnx.batch.workers import Event, in_workers
from univbd_onnx.core.errors import ScanError
from univbd_onnx.core.results import ScanResult, Verdict
from univbd_onnx.files.digests import model_digest
from univbd_onnx.inputs.folder import LISTINGS

UNFINISHED = ScanError("interrupted", "The run ended before this model was scanned.", "Run it again.")


@dataclass(frozen=True)
class Plan:
    """How a run is carried out. None leaves the choice to the defaults."""

    command: str
    keywords: dict[str, Any] = field(default_factory=dict)  # those that only this command takes
    jobs: int | None = None
    timeout: float | None = None
    cache_dir: Path | None = None
    ray: str | None = None


class Run:
    """`results` are in the order of the sources."""

    def __init__(self, sources: Sequence[Source], policy: Policy, flags: dict[str, Any], plan: Plan) -> None:
        self._sources, self._policy, self._plan = sources, policy, plan
        self._cache = Cache(plan.cache_dir) if plan.cache_dir and plan.command == "scan" else None
        self._options = [policy.options(source.name, flags) for source in sources]
        self._keys: dict[int, Key] = {}
        self.results = [ScanResult.failed(s.name, o, UNFINISHED) for s, o in zip(sources, self._options, strict=True)]

    def carry_out(self, progress: Callable[[float], None]) -> Generator[ScanResult | None, None, None]:
        """Yield each result as it comes, and None now and then. `progress` hears the share of the work that is done."""
        tasks: dict[int, Task] = {}
        listed = cache(lambda name, place: LISTINGS[name](place))
        for number in range(len(self._sources)):
            if isinstance(found := self._prepared(number, listed), Task):
                tasks[number] = found
            else:
                yield self._finished(number, found)
        numbers, shares = list(tasks), [0.0] * len(tasks)
        for event in self._events(list(tasks.values()), progress):
            if event:
                place, news = event
                shares[place] = 1 if isinstance(news, ScanResult) else news
                progress(sum(shares) / len(shares))
                if isinstance(news, ScanResult):
                    self._keep(numbers[place], news)
                    yield self._finished(numbers[place], news)
            yield None

    def _prepared(self, number: int, listed: Callable[[str, Any], Any]) -> Task | ScanResult:
        source, options = self._sources[number], self._options[number]
        try:
            if source.error or source.file is None:
                raise source.error or UNFINISHED
            places = {name: place for name in LISTINGS if (place := getattr(options, name)) is not None}
            options = replace(options, **{name: listed(name, place) for name, place in places.items()})
        except ScanError as error:
            return ScanResult.failed(source.name, options, error)
        task = Task(source.name, source.file, options, self._plan.command, self._plan.keywords)
        if self._cache:
            try:
                self._keys[number] = self._cache.key(task)
            except ScanError as error:
                return task.failed(error)
            if kept := self._cache.get(self._keys[number]):
                return replace(kept, path=source.name)
        return task

    def _events(self, tasks: list[Task], progress: Callable[[float], None]) -> Iterator[Event | None]:
        plan = self._plan
        if plan.ray and tasks:
            yield from on_ray(tasks, plan.ray, plan.jobs, plan.timeout)
        elif len(self._sources) == len(tasks) == 1 and not (plan.jobs or plan.timeout) and _stays_here(tasks[0]):
            yield 0, tasks[0].perform(lambda done, planned: progress(done / planned))
        else:
            yield from in_workers(tasks, plan.jobs or 1, plan.timeout)

    def _keep(self, number: int, result: ScanResult) -> None:
        try:
            if self._cache:
                self._cache.put(self._keys[number], result)
        except OSError as error:
            logging.getLogger(__name__).warning("univbd-onnx: a result could not be cached: %s", error.strerror)

    def _finished(self, number: int, result: ScanResult) -> ScanResult:
        source = self._sources[number]
        result = replace(result, notes=[*result.notes, *source.notes])
        # Ray and the cache may have read the same pictures in another folder.
        images, data = (str(Path(place or "")) for place in (self._options[number].images, self._options[number].data))
        result = replace(result, pictures=result.pictures and replace(result.pictures, folder=images))
        result = replace(result, training_files=result.training_files and replace(result.training_files, folder=data))
        if result.verdict not in (None, Verdict.NOT_DETECTED) and self._policy.waivers:
            if result.digest is None and source.file:  # so that a time-out or another format can be waived
                with suppress(ScanError):
                    result = replace(result, digest=model_digest(source.file))
            result = replace(result, waiver=self._policy.waivers.get(result.digest or ""))
        self.results[number] = result
        return result


def _stays_here(task: Task) -> bool:
    """Whether to do without a worker, which would turn even an abort in native code into an `error`.

    A program that calls the command with torch loaded would pay to load it again, and a worker cannot open this
    process's descriptors, such as a shell's <(...).
    """
    own = any(str(path).startswith(("/dev/fd/", "/proc/self/")) for path in (task.path, task.options.labels))
    return own or "torch" in sys.modules
