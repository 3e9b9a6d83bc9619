"""The manual's pictures."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from bench.harness.run import machine

# Greys for DDP and blue for us, which also differ in print.
_WAYS = {
    "Stock DDP": "#C4C4C4",
    "DDP with its best bucket size": "#858585",
    "bucketline.wrap(model)": "#0072B2",
}


def step_time(times: Sequence[float], setting: str) -> Figure:
    """`times` are the milliseconds of the three ways."""
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    panel = figure.subplots()
    bars = panel.barh(list(_WAYS), times, color=list(_WAYS.values()), height=0.72)
    panel.bar_label(bars, fmt="{:,.0f}", padding=3)
    panel.set_xticks([])
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
    panel.invert_yaxis()
    panel.set_xlim(0, 1.1 * max(times))
    figure.suptitle("Milliseconds for a training step; shorter is better", fontweight="bold")
    figure.supxlabel(f"{setting}\nMeasured on {machine()}.", fontsize="small", color="#555555")
    return figure
