"""The median wall time and the peak memory of whole Python processes, on Linux."""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import time


def measure(arguments: str) -> tuple[float, float]:
    """Seconds and gigabytes of one run."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *shlex.split(arguments)], stdout=subprocess.DEVNULL)
    usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - started, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="+", help="arguments for python, such as 'cli.py scan samples'")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    for command in args.commands:
        seconds, memory = zip(*(measure(command) for _ in range(args.runs)), strict=True)
        print(f"| `{command}` | {statistics.median(seconds):.2f} | {max(memory):.1f} |", flush=True)


if __name__ == "__main__":
    main()
