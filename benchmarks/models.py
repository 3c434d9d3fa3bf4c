"""Keras exports on our runtime and its peers: the first answer, and then the steady state.

    python -m benchmarks.models [--batch N...] [--folder DIR] [--only first|steady] [MODEL...]

`--folder` keeps the exports and their ONNX conversions, which take longer to make than to time.
Unset OPENBLAS_CORETYPE for it, if that holds numpy to an older processor's instructions.
"""

import argparse
import gc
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

# The tests force oneDNN on, which on some processors makes convolutions 100 times slower.
del os.environ["TF_ENABLE_ONEDNN_OPTS"]

MODELS = ["mlp", "lstm", "encoder", "resnet50", "mobilenet_v2", "unet"]
SECONDS_PER_TURN = 0.15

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


def onnx_session(folder: Path):
    """Returns onnxruntime's session for an export, or None if it cannot load the conversion."""
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidGraph

    file = folder.with_suffix(".onnx")
    if not file.exists():
        options = ["--saved-model", folder, "--output", file, "--opset", "18"]
        command = [sys.executable, "-m", "tf2onnx.convert", *options]
        subprocess.run(command, check=True, capture_output=True)
    try:
        return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    except (Fail, InvalidGraph) as error:
        print(f"onnxruntime does not load {folder.name}: {str(error)[-100:]}", file=sys.stderr)
        return None


def steady_state(folder: Path, batches: dict[int, dict[str, np.ndarray]]) -> None:
    """Times each batch against TensorFlow, and against onnxruntime in the same race."""
    import tensorflow as tf

    loaded, session = tf.saved_model.load(folder), onnx_session(folder)
    theirs, ours = (m.signatures["serving_default"] for m in (loaded, runtime.load(folder)))
    gc.freeze()  # Or each collection between turns would walk all of TensorFlow.
    for batch, inputs in batches.items():
        tensors = {name: tf.constant(value) for name, value in inputs.items()}
        calls = {
            "fsio": lambda inputs=inputs: [*ours(**inputs).values()],
            "tensorflow": lambda tensors=tensors: [y.numpy() for y in theirs(**tensors).values()],
        }
        if session:
            calls["onnxruntime"] = partial(session.run, None, inputs)
        times = milliseconds_per_call(calls)
        for peer in list(calls)[1:]:
            pair = {name: times[name] for name in ("fsio", peer)}
            report(f"{folder.name}, batch {batch}, steady (ms)", pair)


def milliseconds_per_call(calls: dict) -> dict[str, float]:
    """Times runs of calls. Each run starts once the others' threads have stopped spinning."""
    expected, counts = calls["tensorflow"](), {}
    for name, call in calls.items():
        for _ in range(3):  # fsio plans, records, and then replays.
            start = time.perf_counter()
            actual = call()
            counts[name] = max(1, int(SECONDS_PER_TURN / (time.perf_counter() - start)))
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3, err_msg=name)

    def repeat(name: str) -> None:
        for _ in range(counts[name]):
            calls[name]()

    runs = {name: partial(repeat, name) for name in calls}
    seconds = race(runs, before=lambda _: time.sleep(0.1))
    return {name: 1000 * total / counts[name] for name, total in seconds.items()}


def main() -> None:
    """Exports the models that the folder lacks, and times them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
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
            batches = {
                batch: {k: keras_models.example(p.shape, p.dtype, batch) for k, p in ports.items()}
                for batch in options.batch
            }
            if options.only != "steady":
                first_answer(folder, batches[options.batch[0]])
            if options.only != "first":
                steady_state(folder, batches)


if __name__ == "__main__":
    main()
