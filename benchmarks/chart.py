"""The README's chart: one panel of bars for each workload."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.report import Samples

LABELS = {
    "direct": "zmqvec, same host",
    "tcp": "zmqvec, over TCP",
    "sync": "SyncVectorEnv",
    "async": "AsyncVectorEnv",
    "subproc": "SB3 SubprocVecEnv",
    "ray": "Ray actors",
    "envpool": "EnvPool (its own C++ envs)",
}
COLOURS = {"direct": "#1560bd", "tcp": "#6aa3e8"}
GREY = "#b4b9c0"


def draw(rates: dict[str, Samples], subtitle: str, path: Path) -> None:
    """Draw the median rates of four workloads."""
    figure = Figure(figsize=(10, 5.6), dpi=130, layout=ConstrainedLayoutEngine(hspace=0.08, wspace=0.04))
    figure.suptitle(f"Env steps per second, more is better\n{subtitle}", fontsize=11)
    panels = figure.subplots(2, 2, sharey=True).flat
    for panel, (workload, samples) in zip(panels, rates.items(), strict=True):
        medians = [statistics.median(samples.get(name, [0])) for name in LABELS]
        bars = panel.barh(list(LABELS.values()), medians, color=[COLOURS.get(name, GREY) for name in LABELS])
        panel.bar_label(
            bars, [f"{each:,.0f}" if each else "cannot run this env" for each in medians], padding=4
        )
        panel.set_title(
            workload.replace(" x ", " \N{MULTIPLICATION SIGN} "), loc="left", fontweight="bold", fontsize=11
        )
        panel.set(xlim=(0, max(medians) * 1.22), ylim=(len(LABELS) - 0.4, -0.6), xticks=[])
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path)
