"""The docs' charts: one panel of bars for each workload."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.report import Samples

# By the start of a contender's name.
COLOURS = {"direct": "#1560bd", "rollouts": "#1560bd", "tcp": "#6aa3e8", "step": "#6aa3e8"}
GREY = "#b4b9c0"


def draw(rates: dict[str, Samples], labels: Mapping[str, str], subtitle: str, path: Path) -> None:
    """Draw the median rates of two or four workloads, for the contenders that have `labels`."""
    rows, colours = len(rates) // 2, [COLOURS.get(name.split("-")[0], GREY) for name in labels]
    size = 10, 0.7 + rows * (0.35 + 0.3 * len(labels))
    figure = Figure(figsize=size, dpi=130, layout=ConstrainedLayoutEngine(hspace=0.08, wspace=0.04))
    figure.suptitle(f"Env steps per second, more is better\n{subtitle}", fontsize=11)
    panels = figure.subplots(rows, 2, sharey=True).flat
    for panel, (workload, samples) in zip(panels, rates.items(), strict=True):
        medians = [statistics.median(samples.get(name, [0])) for name in labels]
        bars = panel.barh(list(labels.values()), medians, color=colours)
        panel.bar_label(
            bars, [f"{each:,.0f}" if each else "cannot run this env" for each in medians], padding=4
        )
        panel.set_title(
            workload.replace(" x ", " \N{MULTIPLICATION SIGN} "), loc="left", fontweight="bold", fontsize=11
        )
        panel.set(xlim=(0, max(medians) * 1.22), ylim=(len(labels) - 0.4, -0.6), xticks=[])
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)
