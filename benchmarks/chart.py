"""Draws the comparison with llama-server."""

import statistics
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from arriero.client.workloads import WORKLOADS

Rates = dict[str, dict[str, dict[str, list[float]]]]
"""Output tokens per second in each turn, by model, workload and server."""

OURS, DEFAULTS, TUNED = "Arriero", "llama-server", "llama-server, tuned"
_COLOURS = {OURS: "#c2571a", DEFAULTS: "#b9c0c8", TUNED: "#5b6570"}


def draw(rates: Rates, path: Path) -> None:
    """A model may lack some workloads, and a workload some servers."""
    rows = [name for name in WORKLOADS if any(name in workloads for workloads in rates.values())]
    figure = Figure(figsize=(2.3 * max(2, len(rates)) + 1.2, 4.2), layout="constrained")
    [panels] = figure.subplots(1, len(rates), sharey=True, squeeze=False)
    legend = {}
    for panel, (model, workloads) in zip(panels, rates.items(), strict=True):
        for workload, servers in workloads.items():
            for number, (server, turns) in enumerate(servers.items()):
                place = rows.index(workload) + 0.27 * (number - (len(servers) - 1) / 2)
                median = statistics.median(turns)
                errors = [[median - min(turns)], [max(turns) - median]]
                style = {"color": _COLOURS[server], "error_kw": {"linewidth": 0.7}}
                legend[server] = bar = panel.barh(place, median, 0.27, xerr=errors, **style)
                # The bars of `long-prompt` are too short to compare by eye.
                panel.bar_label(bar, [f"{median:.3g}"], padding=2, fontsize=6)
        panel.set_yticks(range(len(rows)), rows)
        panel.margins(x=0.12)
        panel.set_title(model, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Output tokens per second: median and range", fontsize=10)
    names = [name for name in _COLOURS if name in legend]
    bars = [legend[name] for name in names]
    figure.legend(bars, names, loc="outside upper center", ncols=3, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "arriero"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
