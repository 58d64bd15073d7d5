"""Draws the comparison with llama-server."""

import statistics
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

Rates = dict[str, dict[str, dict[str, list[float]]]]
"""Output tokens per second in each turn, by model, workload and server."""

_COLOURS = ("#c2571a", "#b9c0c8", "#5b6570")


def draw(rates: Rates, path: Path) -> None:
    figure = Figure(figsize=(2.3 * len(rates) + 1.2, 3.6), layout="constrained")
    [panels] = figure.subplots(1, len(rates), sharey=True, squeeze=False)
    for panel, (model, workloads) in zip(panels, rates.items(), strict=True):
        for number, server in enumerate(next(iter(workloads.values()))):
            turns = [servers[server] for servers in workloads.values()]
            medians = [statistics.median(each) for each in turns]
            below = [median - min(each) for median, each in zip(medians, turns, strict=True)]
            above = [max(each) - median for median, each in zip(medians, turns, strict=True)]
            places = [row + 0.27 * (number - 1) for row in range(len(turns))]
            style = {"color": _COLOURS[number], "label": server, "error_kw": {"linewidth": 0.7}}
            panel.barh(places, medians, 0.27, xerr=[below, above], **style)
        panel.set_yticks(range(len(workloads)), list(workloads))
        panel.set_title(model, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Output tokens per second: median and range", fontsize=10)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "arriero"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
