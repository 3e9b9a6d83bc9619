"""The manual's pictures."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from bench.harness.run import machine

# Greys for DDP and blues for us, which also differ in print.
_WAYS = {
    "Stock DDP": "#C4C4C4",
    "DDP with its best bucket size": "#858585",
    "Bucketline": "#56B4E9",
    "Bucketline with overlap_forward": "#0072B2",
}


def step_time(steps: Mapping[str, Sequence[float]], hosts: int) -> Figure:
    """`steps` has, for each trace, the milliseconds of the four ways."""
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    panels = figure.subplots(1, len(steps), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (trace, times) in zip(panels, steps.items(), strict=True):
        bars = panel.barh(list(_WAYS), times, color=list(_WAYS.values()), height=0.72)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set_title(trace, loc="left", fontsize="medium")
        panel.set_xticks([])
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    panels[0].set_xlim(0, 1.2 * max(map(max, steps.values())))
    figure.suptitle("Milliseconds for a training step; shorter is better", fontweight="bold")
    figure.supxlabel(
        f"Replayed on {hosts} emulated hosts, where sending the gradients takes as long as "
        f"computing them.\nMeasured on {machine()}.",
        fontsize="small",
        color="#555555",
    )
    return figure
