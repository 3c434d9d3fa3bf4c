"""Saves, loads and verifies 1,000,000 tensors of 16 bytes, each in a new process.

Memory is the peak of the whole process. That of a save includes the tree, whose share is shown.
Usage: python -m benchmarks.million [FILE_NAME]
"""

import sys
import tempfile
import time

import numpy as np

from benchmarks.memory import in_new_process, resident
from fsio import checkpoint

COUNT = 1_000_000


def measure(action: str, path: str) -> str:
    arguments = [path]
    if action == "save":
        arguments.append({f"block{i}.weight": np.full(4, i, np.float32) for i in range(COUNT)})
    function = getattr(checkpoint, action)
    before, cpu, start = resident("VmRSS"), time.process_time(), time.perf_counter()
    result = function(*arguments)
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    assert action != "load" or len(result) == COUNT
    assert action != "verify" or result.ok
    memory = f"{resident('VmHWM'):.0f} MiB, of which {before:.0f} before"
    return f"| {COUNT:,} tensors, {action} | {seconds:.2f} s ({cpu:.2f} of CPU) | {memory} |"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/{sys.argv[1] if sys.argv[1:] else 'model'}"
        for action in ("save", "load", "verify"):
            print(in_new_process(measure, action, path), flush=True)


if __name__ == "__main__":
    main()
