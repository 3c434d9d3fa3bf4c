"""A tour of fsio that needs only the base install: no PyTorch, TensorFlow or JAX."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import fsio
from fsio import checkpoint, runtime
from fsio.runtime import ops

random = np.random.default_rng(0)

# The task: is a point inside the unit circle?
POINTS = random.uniform(-1.3, 1.3, (512, 2)).astype(np.float32)
INSIDE = (np.hypot(*POINTS.T) < 1).astype(np.int32)


def new_model():
    def layer(inputs, outputs):
        kernel = random.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
        bias = np.zeros(outputs, np.float32)
        return {"kernel": runtime.Variable(kernel), "bias": runtime.Variable(bias)}

    return {"hidden": layer(2, 32), "output": layer(32, 2)}


def logits(model, points):
    hidden = ops.Relu(points @ model["hidden"]["kernel"] + model["hidden"]["bias"])
    return hidden @ model["output"]["kernel"] + model["output"]["bias"]


def train_step(model):
    with runtime.GradientTape() as tape:
        losses = ops.SparseSoftmaxCrossEntropyWithLogits(logits(model, POINTS), INSIDE).loss
        loss = ops.Mean(losses, axis=0)
    variables = tape.watched_variables()
    for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
        variable.assign_sub(0.5 * gradient)
    return float(loss)


def train(killed_at=None):
    model, done = new_model(), 0
    with checkpoint.Manager("run", keep_last=3, save_every=100) as manager:
        with contextlib.suppress(fsio.NotFoundError):
            done, _ = manager.restore(into=model)
            print(f"resumed from step {done}")
        for step in range(done + 1, 401):
            if step == killed_at:
                print(f"kill -9 at step {step}", flush=True)
                signal.raise_signal(signal.SIGKILL)
            loss = train_step(model)
            manager.save(step, model, metrics={"loss": loss})  # In the background.


def a_run_is_killed_and_resumes():
    doomed = multiprocessing.Process(target=train, kwargs={"killed_at": 270})
    doomed.start()
    doomed.join()
    train()
    command("inspect run")


def a_pytorch_file_needs_no_torch():
    checkpoint.save("model.pt", checkpoint.load("run"))
    kernel = checkpoint.load("model.pt")["hidden"]["kernel"]
    print(f"wrote model.pt, and read back hidden/kernel: {kernel.dtype} {kernel.shape}")
    command("inspect model.pt")


def a_hostile_pickle_stays_inert():
    class Trap:
        def __reduce__(self):
            return os.system, ("touch hacked",)

    # PyTorch's older format: three pickles of header, the object, and its storages' keys.
    parts = 0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, {"extra": Trap()}, []
    Path("upload.pt").write_bytes(b"".join(pickle.dumps(part, protocol=2) for part in parts))

    print("loads as data:", checkpoint.load("upload.pt"))
    assert not Path("hacked").exists()
    command("verify upload.pt", status=1)


def a_flipped_bit_is_caught():
    content = bytearray(Path("model.pt").read_bytes())
    kernel = checkpoint.load("model.pt")["output"]["kernel"]
    content[content.index(kernel.tobytes())] ^= 1
    Path("damaged.pt").write_bytes(content)
    command("verify model.pt damaged.pt", status=1)


def checkpoints_are_converted_and_compared():
    command("convert model.pt half.safetensors --cast bfloat16")
    command("average run --last 3 --output mean.safetensors")
    command("diff model.pt mean.safetensors", status=1)
    command("inspect run --html report.html")


def a_model_is_exported_and_run():
    model = checkpoint.load("mean.safetensors", into=new_model())

    @runtime.function(points=runtime.TensorSpec((None, 2), "float32"))
    def predict(points):
        return {"inside": ops.Softmax(logits(model, points))[:, 1]}

    runtime.export("circle", {"serving_default": predict})
    command("run circle --input points=[[0.1,0.2],[0.7,-0.7],[-1.2,0.9]]")


def command(line, status=0):
    print("$ fsio", line, flush=True)
    assert subprocess.call([sys.executable, "-m", "fsio", *line.split()]) == status


SCENES = {
    "A training run is killed, and resumes": a_run_is_killed_and_resumes,
    "A PyTorch file is written and read, with no torch": a_pytorch_file_needs_no_torch,
    "A hostile pickle stays inert": a_hostile_pickle_stays_inert,
    "One flipped bit is caught": a_flipped_bit_is_caught,
    "Convert, average, compare and report": checkpoints_are_converted_and_compared,
    "A SavedModel is exported and run, with no TensorFlow": a_model_is_exported_and_run,
}

if __name__ == "__main__":
    folder = tempfile.mkdtemp(prefix="fsio-demo-")
    os.chdir(folder)
    for number, (title, scene) in enumerate(SCENES.items(), 1):
        print(f"── {number}. {title}", flush=True)
        scene()
        print()
    print(f"The files are in {folder}. Open report.html in a browser.")
