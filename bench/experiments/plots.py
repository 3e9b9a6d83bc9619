"""The manual's pictures."""

from collections.abc import Mapping, Sequence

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


def race(curves: Mapping[str, Mapping[float, float]], target: float, setting: str) -> Figure:
    """`curves` have each way's loss by the seconds so far."""
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    panel = figure.subplots()
    rivals = iter(["#858585", "#C4C4C4", "#009E73", "#E69F00", "#D55E00"])
    ours = iter(["#56B4E9", "#0072B2"])
    for name, curve in curves.items():
        color, width = (next(ours), 2.5) if name.startswith("Ours") else (next(rivals), 1.3)
        panel.plot(list(curve), list(curve.values()), label=name, color=color, linewidth=width)
    panel.axhline(
        target, color="black", linestyle=":", linewidth=1, label="Exact training's final loss"
    )
    panel.set(
        xscale="log", xlabel="Seconds", ylabel="Held-out loss", ylim=(target - 0.05, 1.3 * target)
    )
    panel.set_xlim(left=1)
    panel.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    figure.suptitle("Loss against time on a slow link; further left is better", fontweight="bold")
    figure.supxlabel(f"{setting}\nMeasured on {machine()}.", fontsize="small", color="#555555")
    return figure
