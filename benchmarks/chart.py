"""The speed benchmark as a picture."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def draw(ratios: dict[str, np.ndarray], names: list[str], path: Path) -> None:
    """`ratios` has a row of quartiles for each contender, by workload."""
    figure = Figure(figsize=(2.5 + 3 * len(ratios), 1 + 0.27 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(ratios), sharey=True, squeeze=False)[0]
    colours = ["#2a78c2" if name.startswith("funcshard") else "#a8adb3" for name in names]
    for panel, (workload, quartiles) in zip(panels, ratios.items(), strict=True):
        low, median, high = quartiles.T
        bars = panel.barh(names, median, xerr=[median - low, high - median], color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        panel.set(title=workload, xlabel=f"step time, times {names[0]}")
        panel.margins(x=0.15, y=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)
    print(f"\nThe chart is in {path}.")
