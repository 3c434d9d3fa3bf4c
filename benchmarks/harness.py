"""Times contenders in turn, round after round, so that the machine's noise falls on all alike."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping

_FINALISTS = {"peer": 3, "raw": 2}
_LONG_SECONDS = 1


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    before: Callable[[str], object] = lambda name: None,
    knock_out: bool = False,
) -> dict[str, float]:
    """Returns median seconds by name, after one warm-up round. Each round has its own order.

    `before(name)` runs untimed ahead of each call, and each result is freed untimed.

    With `knock_out`, only ours and the fastest few run every round. The others stop after two
    calls, or one that is long, and are given their best time, which can only flatter them.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    gc.collect()
    gc.freeze()  # Or each collection would go through all that the frameworks have imported.
    for turn in range(rounds + 1):
        for name in random.Random(turn).sample(names, len(names)):
            before(name)
            gc.collect()
            start = time.perf_counter()
            result = contenders[name]()
            seconds[name].append(time.perf_counter() - start)
            del result
        if knock_out and turn < 2:
            fastest = _fastest(seconds)
            retried = [n for n in names if not turn and seconds[n][0] < _LONG_SECONDS]
            names = [name for name in names if name in fastest + retried]
    gc.unfreeze()
    return {
        name: statistics.median(times[1:]) if len(times) > rounds else min(times)
        for name, times in seconds.items()
    }


def _side(name: str) -> str:
    return next((side for side in ("fsio", "raw") if name.startswith(side)), "peer")


def _fastest(seconds: Mapping[str, list[float]]) -> list[str]:
    ranked = sorted(seconds, key=lambda name: min(seconds[name]))
    sides = {side: [n for n in ranked if _side(n) == side] for side in ("fsio", *_FINALISTS)}
    return [name for side, names in sides.items() for name in names[: _FINALISTS.get(side)]]


def report(job: str, seconds: Mapping[str, float]) -> None:
    """Prints one table row. Names that start with `fsio` are ours, and with `raw`, limits."""
    peers = {name: s for name, s in seconds.items() if _side(name) == "peer"}
    best = min(peers, key=peers.__getitem__)
    ratios = ", ".join(
        f"{name} {peers[best] / s:.2f}x" for name, s in seconds.items() if name.startswith("fsio")
    )
    times = ", ".join(f"{name} {s:.4g}" for name, s in seconds.items())
    print(f"| {job} | {ratios} of {best} | {times} |", flush=True)
