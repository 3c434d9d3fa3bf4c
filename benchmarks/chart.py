"""Draws one run's times as bars, a panel for each job."""

from collections.abc import Mapping

import matplotlib
from matplotlib.figure import Figure

COLOURS = {"fsio": "#1f6feb", "raw": "#d0d7de"}
PEER = "#8c959f"


def draw(path: str, title: str, jobs: Mapping[str, Mapping[str, float]]) -> None:
    figure = Figure(figsize=(11, 3.1), layout="constrained")
    figure.suptitle(title, fontsize=11)
    for axes, (job, seconds) in zip(figure.subplots(1, len(jobs)), jobs.items(), strict=True):
        shown = {"raw bytes" if name.startswith("raw") else name: s for name, s in seconds.items()}
        names = sorted(shown, key=shown.get, reverse=True)
        colours = [COLOURS.get(name.split()[0], PEER) for name in names]
        bars = axes.barh(names, [shown[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=9)
        axes.set_title(job, fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fsio"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
