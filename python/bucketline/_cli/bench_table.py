"""The results of `bucketline bench`, in the columns of nccl-tests."""

from typing import Any

_FIGURES = "{:>12} {:>8} {:>8} {:>7}"
_CASE = "{:>12} {:>12} {:>9} {:>6} {:>5}"
_WORDS = {"None": "none", "True": "on", "False": "off"}


def heading(setting: dict[str, Any], compare: bool) -> str:
    case = _CASE.format("size", "count", "type", "redop", "root")
    figures = _FIGURES.format("time", "algbw", "busbw", "#wrong")
    units = _FIGURES.format("(us)", "(GB/s)", "(GB/s)", "")
    words = {name: _WORDS.get(repr(value), value) for name, value in setting.items()}
    lines = ["  " + "  ".join(f"{name} {word}" for name, word in words.items())]
    if compare:
        owners = (name.rjust(len(figures)) for name in ("bucketline", "torch.distributed"))
        lines.append(" " * len(case) + "".join(owners))
        figures, units = 2 * figures + "  speed-up", 2 * units
    lines += [case + figures, _CASE.format("(B)", "(elements)", "", "", "") + units]
    return "\n".join(f"#{line[1:]}".rstrip() for line in lines)


def line_of(row: dict[str, Any]) -> str:
    root = -1 if row["root"] is None else row["root"]
    line = _CASE.format(
        row["size"], row["count_per_rank"], row["type"], row["redop"] or "none", root
    )
    if "torch" not in row:
        return line + _figures(row)
    speed_up = row["torch"]["time_us"] / row["time_us"]
    return f"{line}{_figures(row)}{_figures(row['torch'])} {speed_up:8.1f}x"


def _figures(row: dict[str, Any]) -> str:
    numbers = (f"{row[name]:.2f}" for name in ("time_us", "algbw", "busbw"))
    return _FIGURES.format(*numbers, "N/A" if row["wrong"] is None else row["wrong"])
