"""Scaling curves and a Gantt chart. The only module that needs matplotlib."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bucketline._planning.formats.files import StrPath, write_atomically
from bucketline._planning.model.timeline import COMPUTE_TRACK, Event
from bucketline._planning.planners import STOCK_DDP
from bucketline._planning.planners.comparison import Comparison

# Okabe and Ito's colours, which the colour-blind can tell apart.
PLAN_STYLES = {
    "auto": ("#0072B2", "o"),
    "wfbp": ("#56B4E9", "v"),
    "single": ("#CC79A7", "s"),
    "mg-wfbp": ("#009E73", "^"),
    "asc-wfbp": ("#E69F00", "x"),
    STOCK_DDP: ("#D55E00", "D"),
}
_KIND_COLOURS = {
    "read": "#999999",
    "copy": "#CC79A7",
    "forward": "#56B4E9",
    "backward": "#0072B2",
    "wait": "#E5E5E5",
    "update": "#009E73",
    "accumulation": "#332288",
    "other": "#999933",
    "all-reduce": "#E69F00",
    "reduce-scatter": "#D55E00",
    "all-gather": "#F0E442",
}
_BOUND_STYLES = {"hook_bound": "--", "forward_bound": "-.", "limit": ":"}
# The top of a chart of step times, over its highest value. The legend lies in between.
_HEADROOM = 1.35


def check_plot_path(path: StrPath) -> str:
    """Returns the picture format that the file's name asks for."""
    extension = Path(path).suffix.lower().removeprefix(".") or "png"
    if extension not in FigureCanvasBase.get_supported_filetypes() or extension == "pgf":
        raise ValueError(f"{path}: cannot draw a .{extension} file; use .png, .svg or .pdf")
    return extension


def save_plot(comparisons: Sequence[Comparison], title: str, path: StrPath) -> None:
    """The what-ifs and the Gantt charts are for the last comparison."""
    figure = Figure(figsize=(10, 9.5), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    axes = figure.subplot_mosaic(
        [["step", "efficiency"], ["what if"] * 2, ["auto"] * 2, [STOCK_DDP] * 2],
        height_ratios=[3, 2, 1, 1],
    )
    _draw_scaling(axes["step"], axes["efficiency"], comparisons)
    axes["step"].set(ylabel="step time (ms)", ylim=(0, _HEADROOM * axes["step"].dataLim.ymax or 1))
    axes["efficiency"].set(ylabel="scaling efficiency (%)", ylim=(0, 105))

    last, kinds = comparisons[-1], set()
    _draw_what_ifs(axes["what if"], last)
    span = max(last.predictions[name].step for name in ("auto", STOCK_DDP)) * 1.02
    for name in ("auto", STOCK_DDP):
        kinds |= _draw_gantt(axes[name], last.events(name), span)
        step_ms = last.predictions[name].step * 1e3
        heading = f"{name} on {last.network.ranks:,} ranks: {step_ms:,.1f} ms a step"
        axes[name].set_title(heading, loc="left", fontsize="medium")
    axes[STOCK_DDP].set_xlabel("time since the step began (ms)")
    legend = [
        Patch(color=fill, label=kind) for kind, fill in _KIND_COLOURS.items() if kind in kinds
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)

    picture = io.BytesIO()
    figure.savefig(picture, format=check_plot_path(path), dpi=110)
    write_atomically(path, picture.getvalue())


def _draw_scaling(step: Axes, efficiency: Axes, comparisons: Sequence[Comparison]) -> None:
    ordered = sorted(comparisons, key=lambda each: each.network.ranks)
    ranks = [each.network.ranks for each in ordered]
    for name, (colour, marker) in PLAN_STYLES.items():
        predictions = [each.predictions[name] for each in ordered]
        for axes, values in (
            (step, [each.step * 1e3 for each in predictions]),
            (efficiency, [each.efficiency * 100 for each in predictions]),
        ):
            on_top = 3 if name == "auto" else 2
            axes.plot(ranks, values, color=colour, marker=marker, label=name, zorder=on_top)
    for bound, style in _BOUND_STYLES.items():
        values = [getattr(each.auto, bound) * 1e3 for each in ordered]
        step.plot(ranks, values, f"k_{style}", label=bound.replace("_", " "))
    step.legend(loc="upper left", ncols=3, fontsize="small", frameon=False)
    for axes in (step, efficiency):
        axes.set(xscale="log", xlabel="ranks")
        axes.set_xticks(ranks, [f"{count:,}" for count in ranks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)


def _draw_what_ifs(axes: Axes, comparison: Comparison) -> None:
    rows = comparison.rows()
    colours = [PLAN_STYLES[STOCK_DDP if "DDP" in row.way else "auto"][0] for row in rows]
    bars = axes.barh(range(len(rows)), [row.step * 1e3 for row in rows], color=colours)
    labels = [f"{row.way}: {row.step * 1e3:,.1f} ms" for row in rows]
    axes.bar_label(bars, labels, padding=4, fontsize="small")
    axes.set(yticks=[], xlim=(0, 1.6 * axes.dataLim.xmax or 1), ylim=(len(rows) - 0.4, -0.6))
    heading = f"step time (ms) with other options, on {comparison.network.ranks:,} ranks"
    axes.set_title(heading, loc="left", fontsize="medium")


def _draw_gantt(axes: Axes, events: list[Event], span: float) -> set[str]:
    """Draws the last step of rank 0, and returns the kinds of event in it."""
    own = [event for event in events if event.rank == 0]
    last_step = max(event.step for event in own)
    in_step = [event for event in own if event.step == last_step and event.track == COMPUTE_TRACK]
    begin = min((event.start for event in in_step), default=0.0)
    end = max((event.end for event in in_step), default=span)
    shown = [event for event in own if event.end > begin + 1e-9 and event.start < end]
    tracks = sorted({event.track for event in shown}, key=lambda name: (len(name) != 4, name))
    for row, track in enumerate(tracks):
        on_track = [event for event in shown if event.track == track]
        starts = [max(event.start, begin) for event in on_track]
        axes.broken_barh(
            [
                ((start - begin) * 1e3, (min(event.end, end) - start) * 1e3)
                for start, event in zip(starts, on_track, strict=True)
            ],
            (row - 0.4, 0.8),
            facecolors=[_KIND_COLOURS[event.kind] for event in on_track],
            edgecolor="white",
            linewidth=0.4 if len(on_track) < 100 else 0,
        )
    axes.set_yticks(range(len(tracks)), tracks)
    axes.set(xlim=(0, span * 1e3 or 1), ylim=(len(tracks) - 0.5, -0.5))
    return {event.kind for event in shown}
