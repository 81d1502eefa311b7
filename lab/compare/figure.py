"""A comparison's figure, at the width of a paper's column."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

Row = dict[str, Any]  # of comparison.json
_STYLE: Any = {"font.size": 8, "legend.fontsize": 7, "lines.markersize": 3, "lines.linewidth": 1.2}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}
_STYLE |= {"pdf.fonttype": 42}  # publishers refuse matplotlib's usual kind of font


@rc_context(_STYLE)
def save(rows: list[Row], *files: Path) -> None:
    setting, series = _sweep(rows)
    columns = 2 if all(len(row["name"]) <= 20 for row in rows) else 1  # of the legend
    height = 2.2 * (1 + bool(series)) + 0.15 * len(rows) / columns
    figure = Figure(figsize=(3.3, height), layout="constrained")
    panels = figure.subplots(1 + bool(series), squeeze=False)[:, 0]
    for number, row in enumerate(rows):
        colour, curves = f"C{number - 1}" if number else "black", 100 * np.array(row["curves"])
        style = {"color": colour, "marker": "osD^v<>"[number % 7]}  # also without colour
        panels[0].plot(row["updates"], curves.mean(0), label=f" {row['name'][:50]}", **style)
        panels[0].fill_between(row["updates"], curves.min(0), curves.max(0), fc=colour, alpha=0.08)
        mean, low, high = (100 * x for x in row["last"].values())
        if any(row in some for some in series):
            panels[1].errorbar(row["terms"][setting], mean, [[mean - low], [high - mean]], **style)
        elif series:
            panels[1].axhline(mean, color=colour, linestyle="--", linewidth=0.8)
    panels[0].set(xlabel="update", ylabel="success, %\n(seeds' mean and range)")
    panels[0].xaxis.get_major_locator().set_params(integer=True)
    if series:
        values = sorted({row["terms"][setting] for some in series for row in some})
        for some in series:
            points = sorted((row["terms"][setting], 100 * row["last"]["mean"]) for row in some)
            panels[1].plot(*zip(*points, strict=True), color="silver", zorder=0)
        panels[1].set_xscale("log" if 0 < 10 * values[0] <= values[-1] else "linear")
        panels[1].set(xlabel=setting, ylabel="last success, %\n(95% interval)")
        panels[1].set_xticks(values, [f"{value:g}" for value in values])
        panels[1].minorticks_off()
    figure.legend(loc="outside lower center", frameon=False, ncols=columns)
    for file in files:
        figure.savefig(file, dpi=220)


def _sweep(rows: list[Row]) -> tuple[str, list[list[Row]]]:
    """The number that most arms differ in alone, and those arms."""
    groups: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for name in (name for name, x in row["terms"].items() if type(x) in (int, float)):
            groups[name][repr(row["terms"] | {name: None})].append(row)
    series = {name: [x for x in some.values() if x[1:]] for name, some in groups.items()}
    return max(series.items(), key=lambda pair: sum(map(len, pair[1])))
