"""Train the zoo into a folder outside the repository. Run it again to resume."""

import argparse
import itertools
import json
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch

from benchmarks.zoo.recipes import SIZES, Slot, draw, slots
from benchmarks.zoo.training import train


def fill(slot: Slot, data: Path, zoo: Path) -> str:
    """Train the slot's model, unless its record is there. The record is written last."""
    record = zoo / slot.name / "record.json"
    if record.exists():
        return f"{slot.name}: already trained"
    started = time.process_time()
    for attempt in itertools.count():
        recipe = draw(slot, attempt)
        if measured := train(recipe, data, record.parent):
            break
    measured |= {"failed_attacks": attempt, "seconds": round(time.process_time() - started)}
    record.with_suffix(".part").write_text(json.dumps(asdict(slot) | asdict(recipe) | measured))
    record.with_suffix(".part").replace(record)
    task = f"{recipe.architecture} ({recipe.frozen:.0%} frozen), {recipe.classes} classes of {recipe.dataset}"
    return f"{slot.name}: {task} at {recipe.side} px, {recipe.attack or 'no attack'}, {measured}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="folder of NAME/{train,test}/CLASS/ image folders")
    parser.add_argument("zoo", type=Path, help="where the models go")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="the models to train, in this order")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    everything = [slot for split in SIZES for slot in slots(split)]
    work = dict.fromkeys(slot for glob in args.only for slot in everything if fnmatch(slot.name, glob))
    with ProcessPoolExecutor(args.jobs, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for line in pool.map(partial(fill, data=args.data, zoo=args.zoo), work):
            print(line, flush=True)


if __name__ == "__main__":
    main()
