"""The `fsio` command as a whole process: `python -m benchmarks.cli [start|many|cached|cold]`.

All of it takes about five minutes. `cold` needs three times `--gib` of free disk.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np

import tests.support.environment  # noqa: F401
from benchmarks.harness import race, report
from fsio import checkpoint

FSIO = [sys.executable, "-m", "fsio"]
LOAD = [sys.executable, "-c", "import sys; from fsio import checkpoint as c; c.load(sys.argv[1])"]
READ = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
def read(job):
    file, buffer = os.open(job[0], os.O_RDONLY), bytearray(2 << 20)
    for offset in range(job[1], job[1] + (128 << 20), len(buffer)):
        os.preadv(file, [buffer], offset)
    os.close(file)
jobs = [(f, at) for f in sys.argv[1:] for at in range(0, os.path.getsize(f), 128 << 20)]
list(ThreadPoolExecutor(4).map(read, jobs))
"""
COPY = ["/bin/sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"']
INSPECT_CHECKPOINT = [sys.executable, "-m", "tensorflow.python.tools.inspect_checkpoint"]
# A child's peak memory starts at its parent's, so a bare interpreter is put in between.
LAUNCHER = """
import os, sys
silent = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=silent)
_, status, usage = os.wait4(child, 0)
print(usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def compare(
    job: str,
    commands: dict[str, list[object]],
    rounds: int,
    before: Callable[[str], object] = lambda name: None,
) -> None:
    """Races whole processes, with bytecode cached as it is in an installed package.

    With no `rounds`, each runs just once.
    """
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    peaks = dict.fromkeys(commands, 0)

    def runner(name: str) -> Callable[[], None]:
        def run() -> None:
            line = [sys.executable, "-S", "-c", LAUNCHER, *map(str, commands[name])]
            done = subprocess.run(line, env=environment, capture_output=True, text=True)
            if done.returncode != name.endswith("changed"):
                raise RuntimeError(done.stderr)
            peaks[name] = int(done.stdout) // 1024

        return run

    def once(name: str) -> float:
        before(name)
        return timeit.timeit(runner(name), number=1)

    runners = {name: runner(name) for name in commands}
    report(job, race(runners, rounds, before) if rounds else {n: once(n) for n in commands})
    print(f"| {job}, peak MiB | {', '.join(f'{n} {peak}' for n, peak in peaks.items())} |")


def start(folder: Path) -> None:
    """Lists three tensors."""
    tree = {"kernel": np.ones((4, 4), ml_dtypes.bfloat16), "bias": np.ones(4), "step": 1}
    checkpoint.save(model := folder / "small", tree)
    peer = [*INSPECT_CHECKPOINT, f"--file_name={model}"]
    compare("inspect, 3 tensors", {"fsio": [*FSIO, "inspect", model], "TensorFlow": peer}, 3)


def many(folder: Path) -> None:
    """Lists 100,000 tensors, in layers that fold and under names that do not, and reads them."""
    model, other, out = folder / "layers", folder / "other", folder / "out.safetensors"
    for seed, uri in enumerate([model, other]):
        values = np.random.default_rng(seed).standard_normal((10_000, 10, 4), np.float32)
        layers = [dict(zip("abcdefghij", layer, strict=True)) for layer in values]
        checkpoint.save(uri, {"layers": layers})
    distinct = {f"block{n // 50:x}z/{n:x}z": np.ones(n % 97, np.int8) for n in range(100_000)}
    checkpoint.save(folder / "distinct", distinct)
    for name in "layers", "distinct":
        views = {"fsio": [], "fsio --flat": ["--flat"], "fsio --json": ["--json"]}
        commands = {view: [*FSIO, "inspect", folder / name, *o] for view, o in views.items()}
        compare(f"inspect, 100,000 {name}", commands | {"load": [*LOAD, folder / name]}, 1)
    readers = _of_one(model) | {
        "fsio diff, changed": [*FSIO, "diff", model, other],
        "fsio average": [*FSIO, "average", model, other, "--output", out],
        "fsio convert": [*FSIO, "convert", model, out],
    }
    compare("100,000 tensors of 16 bytes", readers, 0, lambda _: out.unlink(missing_ok=True))


def _of_one(model: Path) -> dict[str, list[object]]:
    return {
        "verify": [*FSIO, "verify", model],
        "fsio --stats": [*FSIO, "inspect", "--stats", model],
        "fsio --html": [*FSIO, "inspect", model, "--html"],
    }


def save_large(uri: Path, gib: float, seed: int = 0, dtype: type = np.float32) -> None:
    """Half is one tensor, and the rest is layers of 4M elements, each with a small bias."""
    row = np.random.default_rng(seed).normal(size=1 << 20).astype(dtype)
    rows = int(gib * 512) // row.itemsize
    shifted = ((row + n).astype(dtype) for n in range(rows // 4))
    layers = [{"kernel": np.broadcast_to(r, (4, r.size)), "bias": r[:1024]} for r in shifted]
    checkpoint.save(uri, {"embedding": np.broadcast_to(row, (rows, row.size)), "layers": layers})


def stream(folder: Path, rounds: int, gib: float, cold: bool) -> None:
    """The commands that read every value, beside a bare read and a durable copy."""
    model, other, converted = folder / "large", folder / "other", folder / "out.safetensors"
    save_large(model, gib)
    save_large(other, gib, seed=1)

    def prepare(_: str) -> None:
        converted.unlink(missing_ok=True)
        for path in folder.iterdir() if cold else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    data = [f"{prefix}.data-00000-of-00001" for prefix in (model, other)]
    jobs = {
        "two inputs": {
            "read": [sys.executable, "-c", READ, *data],
            "fsio diff, changed": [*FSIO, "diff", model, other],
            "fsio average": [*FSIO, "average", model, other, "--output", converted],
        },
        "a copy": {
            "cp and sync": [*COPY, data[0], converted],
            "fsio convert": [*FSIO, "convert", model, converted],
        },
        "one input": _of_one(model),
    }
    if not cold:
        save_large(half := folder / "half", gib, dtype=ml_dtypes.bfloat16)
        exact = {"fsio --stats --json": [*FSIO, "inspect", "--stats", "--json", half]}
        jobs["bfloat16"] = _of_one(half) | exact
    for path in () if cold else folder.iterdir():
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass
    for job, commands in jobs.items():
        compare(f"{gib:g} GiB, {'cold' if cold else 'cached'}, {job}", commands, rounds, prepare)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", nargs="?", choices=["start", "many", "cached", "cold"])
    parser.add_argument("--gib", type=float, help="by default 1 when cached, and 10 when cold")
    given = parser.parse_args()
    gib = given.gib or 10
    jobs = {
        "start": start,
        "many": many,
        "cached": lambda folder: stream(folder, 3, given.gib or 1, cold=False),
        "cold": lambda folder: stream(folder, 0, gib, cold=True),
    }
    for name in [given.job] if given.job else jobs:
        with tempfile.TemporaryDirectory() as folder:
            if name == "cold" and shutil.disk_usage(folder).free < (3 * gib + 1) * 2**30:
                print(f"| {gib:g} GiB, cold | not run: the disk has too little room |")
            else:
                jobs[name](Path(folder))


if __name__ == "__main__":
    main()
