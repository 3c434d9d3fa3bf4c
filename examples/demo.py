"""Train a model, checkpoint it, resume, inspect it, export it, and run the export."""

import contextlib
import subprocess
import sys
import tempfile
import time

import numpy as np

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


def train(until):
    """Trains a new model, or carries on from the last checkpoint if there is one."""
    model, done = new_model(), 0
    with checkpoint.Manager("run", keep_last=3, save_every=100) as manager:
        if manager.steps():
            done, _ = manager.restore(into=model)
            print(f"restored step {done}")
        for step in range(done + 1, until + 1):
            loss = train_step(model)
            if manager.save(step, model, metrics={"loss": loss}):  # In the background.
                print(f"step {step}: loss {loss:.3f}, checkpointed")
    return model


def export(model):
    @runtime.function(points=runtime.TensorSpec((None, 2), "float32"))
    def predict(points):
        return {"inside": ops.Softmax(logits(model, points))[:, 1]}

    runtime.export("circle", {"serving_default": predict})


def run_export():
    predict = runtime.load("circle").signatures["serving_default"]
    points = [(0.1, 0.2), (0.7, -0.7), (-1.2, 0.9)]
    for point, chance in zip(points, predict(points=points)["inside"], strict=True):
        print(f"{point} is inside the circle with probability {chance:.2f}")


def checkpoint_a_large_model():
    weights = {"layers": [random.random((2048, 4096), np.float32) for _ in range(12)]}
    size = sum(layer.nbytes for layer in weights["layers"])

    with rate("saved durably", size):
        checkpoint.save("large", weights)
    with rate("verified", size):
        report = checkpoint.verify("large")
    with rate("restored", size):
        restored = checkpoint.load("large")

    assert report.ok
    assert all(map(np.array_equal, restored["layers"], weights["layers"]))
    fsio("inspect", "large")


@contextlib.contextmanager
def rate(action, size):
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    print(
        f"{action:<14}{size / 2**20:.0f} MiB in {seconds:.2f} s, {size / 2**30 / seconds:.1f} GiB/s"
    )


def fsio(*arguments):
    print("$ fsio", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "fsio", *arguments], check=True)


def main():
    print("1. Train, with checkpoints")
    train(until=200)

    print("\n2. Resume, as if after a crash")
    model = train(until=400)

    print("\n3. Inspect the run")
    fsio("inspect", "run")

    print("\n4. Export a SavedModel, which TensorFlow can load too")
    export(model)
    fsio("inspect", "circle")

    print("\n5. Run the export")
    run_export()

    print("\n6. Checkpoint something larger, with every byte checksummed")
    checkpoint_a_large_model()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
