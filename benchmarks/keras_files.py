"""`.keras` files: the first answer against Keras, and the steady state against their exports.

python -m benchmarks.keras_files [--batch N] [--only first|steady] [MODEL...]
"""

import argparse
import os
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

MODELS = ["mlp", "lstm", "encoder", "mobilenet_v2"]
SECONDS_PER_TURN = 0.1

_LOADERS = {
    "fsio": "from fsio.runtime import load",
    "keras": "from keras.saving import load_model; load = lambda p: load_model(p, compile=False)",
}
_SCRIPT = "import sys, numpy as np\n{}\nnp.asarray(load(sys.argv[1])(np.load(sys.argv[2])))"


def first_answer(file: Path, x: np.ndarray) -> None:
    """Times new processes. Keras is called directly, which is sooner than `predict`."""
    np.save(saved := file.with_suffix(".npy"), x)
    commands = {
        name: [sys.executable, "-c", _SCRIPT.format(loader), file, saved]
        for name, loader in _LOADERS.items()
    }
    cached = {name: v for name, v in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    run = partial(subprocess.run, check=True, capture_output=True, env=cached)
    seconds = race({name: partial(run, command) for name, command in commands.items()}, 1)
    report(f"{file.name}, new process to first answer (s)", seconds)


def steady_state(file: Path, export: Path, x: np.ndarray) -> None:
    """Times runs of calls, both on our runtime."""
    signature = runtime.load(export).signatures["serving_default"]
    calls = {
        "fsio": partial(runtime.load(file), x),
        "its export": partial(signature, dict.fromkeys(signature.inputs, x)),
    }
    for _ in range(3):
        start = time.perf_counter()
        actual, expected = (call() for call in calls.values())
    count = max(1, int(2 * SECONDS_PER_TURN / (time.perf_counter() - start)))
    np.testing.assert_allclose(actual, *expected.values(), rtol=1e-3, atol=1e-3)
    seconds = race({n: lambda c=call: [c() for _ in range(count)] for n, call in calls.items()})
    milliseconds = {name: 1000 * total / count for name, total in seconds.items()}
    report(f"{file.name}, batch {len(x)}, steady (ms)", milliseconds)


def main() -> None:
    """Saves each model both ways, and times it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--only", choices=["first", "steady"])
    options = parser.parse_args()
    from tests.support import keras_models

    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            model, export = keras_models.BUILDERS[name](), Path(scratch, name)
            keras_models.make_weights_matter(model)
            model.save(file := export.with_suffix(".keras"))
            [port] = runtime.summarize(file).signatures["serving_default"].inputs.values()
            x = keras_models.example(port.shape, port.dtype, options.batch)
            if options.only != "steady":
                first_answer(file, x)
            if options.only != "first":
                model.export(export, verbose=False)
                steady_state(file, export, x)


if __name__ == "__main__":
    main()
