"""Keras exports on our runtime and on TensorFlow: the first answer, and then the steady state.

    python -m benchmarks.models [--batch N] [--folder DIR] [--only first|steady] [MODEL...]

Unset OPENBLAS_CORETYPE for it, if that holds numpy to an older processor's instructions.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import tests.support.environment  # noqa: F401
from benchmarks.harness import race, report
from fsio import runtime

MODELS = ["mlp", "lstm", "encoder", "resnet50", "mobilenet_v2"]
SECONDS_PER_TURN = 0.2

_FIRST_ANSWER = {
    "fsio": "from fsio.runtime import load",
    "tensorflow": "import tensorflow as tf; load = tf.saved_model.load",
}
_SCRIPT = """
import sys, numpy as np
{imports}
model = load(sys.argv[1])
answer = model.signatures["serving_default"](**np.load(sys.argv[2], allow_pickle=True))
np.asarray(*answer.values())
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def first_answer(folder: Path, inputs: dict[str, np.ndarray]) -> None:
    """Times new processes, and compares their peak memory."""
    peaks = {}

    def process(name: str, arguments: Path) -> None:
        script = _SCRIPT.format(imports=_FIRST_ANSWER[name])
        command = [sys.executable, "-c", script, folder, arguments]
        peaks[name] = int(subprocess.run(command, check=True, capture_output=True).stdout) / 1024

    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **inputs)
        seconds = race({name: partial(process, name, file.name) for name in _FIRST_ANSWER}, 2)
    report(f"{folder.name}, new process to first answer (s)", seconds)
    report(f"{folder.name}, its peak memory (MiB)", peaks)


def steady_state(folder: Path, inputs: dict[str, np.ndarray], batch: int) -> None:
    """Times runs of calls. Each run starts once the other side's threads have stopped spinning."""
    import tensorflow as tf

    loaded = tf.saved_model.load(folder)
    theirs, ours = (m.signatures["serving_default"] for m in (loaded, runtime.load(folder)))
    tensors = {name: tf.constant(value) for name, value in inputs.items()}
    calls = {
        "fsio": lambda: ours(**inputs),
        "tensorflow": lambda: {name: y.numpy() for name, y in theirs(**tensors).items()},
    }
    for _ in range(2):
        actual, expected = (call() for call in calls.values())
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-3)
    start = time.perf_counter()
    calls["tensorflow"]()
    count = max(1, int(SECONDS_PER_TURN / (time.perf_counter() - start)))

    def repeat(name: str) -> None:
        for _ in range(count):
            calls[name]()

    seconds = race(
        {name: partial(repeat, name) for name in calls}, before=lambda _: time.sleep(0.1)
    )
    milliseconds = {name: 1000 * total / count for name, total in seconds.items()}
    report(f"{folder.name}, batch {batch}, steady (ms)", milliseconds)


def main() -> None:
    """Exports the models that the folder lacks, and times them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="where to keep the exports between runs")
    parser.add_argument("--only", choices=["first", "steady"])
    options = parser.parse_args()
    from tests.support import keras_models

    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            folder = (options.folder or Path(scratch)) / name
            if not folder.exists():
                keras_models.export(name, folder)
            ports = runtime.summarize(folder).signatures["serving_default"].inputs
            inputs = {
                key: keras_models.example(port.shape, port.dtype, options.batch)
                for key, port in ports.items()
            }
            if options.only != "steady":
                first_answer(folder, inputs)
            if options.only != "first":
                steady_state(folder, inputs, options.batch)


if __name__ == "__main__":
    main()
