"""A run over 200 models with bad files among them: killed halfway, resumed, and run again. Then 50 models afresh."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks import corpus

_BAD = 10


def started(folder: Path, *flags: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "univbd_onnx", "scan", folder, "--range", 0, 1, "-o", f"{folder}.json", *flags]
    return subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def summary(folder: Path) -> tuple[list[dict], str]:
    models = json.loads(Path(f"{folder}.json").read_text())["models"]
    reasons, cached = Counter(model["reason"]["code"] for model in models), sum(model["cached"] for model in models)
    return models, f"{len(models)} models, {cached} from the cache, {dict(reasons)}"


def finished(name: str, folder: Path, *flags: object) -> tuple[list[dict], float]:
    began = time.perf_counter()
    status = started(folder, *flags).wait()
    seconds, (models, text) = time.perf_counter() - began, summary(folder)
    print(f"{name}: status {status} after {seconds:.1f} s; {text}", flush=True)
    return models, seconds


def main() -> None:
    args = corpus.arguments(__doc__).parse_args()
    entries = [
        e for e in corpus.entries(args.work) if e.classes <= 10 and e.side <= 32 and e.architecture != "preact18"
    ]
    with tempfile.TemporaryDirectory() as top:
        many, fifty, cache = (Path(top, name) for name in ("many", "fifty", "cache"))
        for folder, chosen in ((many, entries[: 200 - _BAD]), (fifty, entries[:50])):
            for entry in chosen:
                (folder / entry.name / "1").mkdir(parents=True)
                shutil.copy(entry.path, folder / entry.name / "1" / "model.onnx")
        for number in range(200 - len(list(many.iterdir()))):
            (many / f"bad{number}.{'pt' if number % 3 == 2 else 'onnx'}").write_bytes(
                entries[0].path.read_bytes()[: 999 * number]
            )

        flags = "--jobs", args.jobs, "--timeout", 120, "--cache-dir", cache
        process = started(many, *flags)
        while not cache.is_dir() or len(list(cache.iterdir())) < 100:
            time.sleep(0.1)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        time.sleep(1)
        left = [each for each in workers if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
        print(f"Killed: {len(left)} of {len(workers)} child processes left; {summary(many)[1]}")
        finished("Resumed", many, *flags)
        finished("Again", many, *flags)

        models, seconds = finished("Fifty", fifty, "--jobs", args.jobs)
        share = sum(model["seconds"] for model in models) / args.jobs
        start_up = finished("One bad file", many / "bad1.onnx", "--jobs", 1)[1]
        print(f"Fifty took {(seconds - start_up) / share:.2f} times their share of {share:.1f} s, plus one start-up")


if __name__ == "__main__":
    main()
