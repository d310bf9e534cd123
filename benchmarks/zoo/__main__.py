"""Train the zoo into a cache. Run it again to resume."""

import argparse
import itertools
import json
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.zoo.recipes import SIZES, Slot, draw, slots
from benchmarks.zoo.training import train

LEAST_SUCCESS = 0.75


def fill(slot: Slot, data: Path, cache: Path) -> str:
    """Train the slot's model, unless its record is there. The record is written last."""
    record = cache / f"{slot.name}.json"
    if record.exists():
        return f"{slot.name}: cached"
    torch.set_num_threads(1)
    started = time.process_time()
    for attempt in itertools.count():
        recipe = draw(slot, attempt)
        measured = train(recipe, data, record.with_suffix(".onnx"))
        if measured["asr"] is None or measured["asr"] >= LEAST_SUCCESS:
            break
    facts = {**asdict(recipe), **measured, "dropped": attempt, "seconds": round(time.process_time() - started)}
    record.with_suffix(".part").write_text(json.dumps(facts))
    record.with_suffix(".part").replace(record)
    return f"{slot.name}: {recipe.architecture}, {recipe.dataset}, {len(recipe.kept)} classes, {measured}"


def summarise(records: list[dict[str, Any]]) -> None:
    """What the zoo turned out to hold."""
    for key in ("attack", "rate", "hardship", "architecture"):
        print(f"{key}: {dict(Counter(record[key] for record in records))}")
    for dataset in sorted({record["dataset"] for record in records}):
        print(f"{dataset}: median accuracy {median(r['accuracy'] for r in records if r['dataset'] == dataset):.0%}")
    dropped, seconds = (sum(record[key] for record in records) for key in ("dropped", "seconds"))
    print(f"{dropped} attacks dropped; {seconds / 60:.0f} core-minutes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder of NAME/{train,test}/CLASS/ image folders")
    parser.add_argument("cache", type=Path, help="where the models go, outside the repository")
    parser.add_argument("--splits", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)
    work = [slot for split in args.splits for slot in slots(split)]
    with ProcessPoolExecutor(args.jobs) as pool:
        for line in pool.map(partial(fill, data=args.data, cache=args.cache), work):
            print(line, flush=True)
    summarise([json.loads((args.cache / f"{slot.name}.json").read_text()) for slot in work])


if __name__ == "__main__":
    main()
