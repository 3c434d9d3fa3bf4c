"""A PyTorch run that resumes bit for bit, however it was stopped, and saves on SIGTERM.

    python examples/train.py /tmp/run --steps 500 --save-every 50

The folder may be any URI. Stop the run with `kill`, or with `kill -9`, and start it again.
"""

import argparse
import contextlib
import signal
import threading

import torch
from torch import nn

import fsio
from fsio import checkpoint


def train(folder: str, steps: int, save_every: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)

    def state() -> dict[str, object]:
        random = torch.get_rng_state()
        return {"model": model, "optimizer": optimizer, "schedule": schedule, "random": random}

    # The handler only raises a flag: in the middle of a step, the state is not worth saving.
    preempted = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: preempted.set())

    with checkpoint.Manager(folder, keep_last=2, save_every=save_every) as manager:
        step = 0
        with contextlib.suppress(fsio.NotFoundError):
            step, restored = manager.restore(into=state())
            torch.set_rng_state(restored["random"])

        while step < steps:
            inputs = torch.randn(32, 64)
            loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).sin())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            step += 1

            stopping = preempted.is_set() or step == steps
            manager.save(step, state(), {"loss": loss}, force=stopping)
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
            if stopping:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--save-every", type=int, default=50)
    train(**vars(parser.parse_args()))
