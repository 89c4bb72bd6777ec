"""Draws the rates of each case as bars."""

from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import report
from benchmarks.case import Case

_COLORS = {"feedline": "#2563eb", "bound": "#d4d4d8"}
_PEER_COLOR = "#71717a"
_COLUMN_COUNT = 3


def draw_chart(results: list[tuple[Case, report.Runs]], path: Path) -> None:
    """Saves one bar chart per case of `results` to `path`, in the format of its suffix."""
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": ""})
    rows = [
        results[start : start + _COLUMN_COUNT] for start in range(0, len(results), _COLUMN_COUNT)
    ]
    heights = [2 + max(len(runs) for _, runs in row) for row in rows]
    figure, grid = plt.subplots(
        len(rows),
        _COLUMN_COUNT,
        figsize=(10, 0.19 * sum(heights)),
        height_ratios=[height - 2 for height in heights],
        squeeze=False,
        layout="constrained",
    )
    for axes in grid.flat[len(results) :]:
        axes.remove()
    for axes, (case, runs) in zip(grid.flat, results, strict=False):
        rates = {
            name: report.compute_median(system_runs, "rate") for name, system_runs in runs.items()
        }
        colors = [_COLORS.get(name.partition("-")[0], _PEER_COLOR) for name in rates]
        bars = axes.barh(list(rates), list(rates.values()), color=colors)
        axes.bar_label(bars, list(map(report.format_si, rates.values())), padding=2)
        axes.set(xticks=[], xlim=(0, 1.25 * max(rates.values())))
        axes.set_title(f"{case.name}: {case.unit}s a second", loc="left", fontweight="bold")
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else {})
