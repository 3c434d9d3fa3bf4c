"""Times contenders in turn, round after round, so that the machine's noise falls on all alike."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    before: Callable[[str], object] = lambda name: None,
) -> dict[str, float]:
    """Returns median seconds by name, after one warm-up round. Each round has its own order.

    `before(name)` runs untimed ahead of each call, and each result is freed untimed.
    """
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in random.Random(turn).sample(names, len(names)):
            before(name)
            gc.collect()
            start = time.perf_counter()
            result = contenders[name]()
            seconds[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def report(job: str, seconds: Mapping[str, float]) -> None:
    """Prints one table row. Names that start with `fsio` are ours, and with `raw`, limits."""
    peers = {name: s for name, s in seconds.items() if not name.startswith(("fsio", "raw"))}
    best = min(peers, key=peers.__getitem__)
    ratios = ", ".join(
        f"{name} {peers[best] / s:.2f}x" for name, s in seconds.items() if name.startswith("fsio")
    )
    times = ", ".join(f"{name} {s:.4g}" for name, s in seconds.items())
    print(f"| {job} | {ratios} of {best} | {times} |", flush=True)
