"""The report of `make gpu-check`, in Markdown. A missed speed target fails nothing."""

import json
import re
from typing import NamedTuple

KERNEL_TARGET = 0.85  # of the rate of a copy within the device
AUTO_TARGET = 1.03  # of the time of torch's NCCL all-reduce
STEP_TARGET = 1.01  # of the time of stock DDP's step
STACKS_OF = "The stacks of"
_LOSS_TOLERANCE = 0.01


class Outcome(NamedTuple):
    name: str
    problem: str | None
    seconds: float
    section: str
    is_skipped: bool = False  # the problem is then the reason
    is_outdated: bool = False

    @property
    def verdict(self):
        if self.is_skipped:
            return f"skipped: {self.problem}"
        return (self.problem or "passed") + (", before the source changed" * self.is_outdated)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def verdict(is_met):
    return "met" if is_met else "MISSED"


def excerpt(log, is_failure):
    """The end of a log. After a failure that is longer, with NCCL's warnings and all stacks."""
    before, marker, stacks = log.partition(STACKS_OF)
    lines = before.splitlines()
    shown = lines[-300 if is_failure else -12 :]
    if is_failure:
        warnings = [line for line in lines[: -len(shown)] if "NCCL WARN" in line]
        stacks = re.sub(r"(?m)^Extension modules: .*\n", "", marker + stacks)
        shown = [*warnings[:50], *shown, *stacks.splitlines()]
    return "\n".join(["```", *shown, "```"])


def verbatim(output):
    return f"```\n{output}```"


def example(output):
    """Raises unless the example has ended with stock DDP's loss."""
    rows = re.findall(r"(?m)^(?:stock DDP|Bucketline) +[\d.]+ ms +(\S+)$", output)
    stock, ours = map(float, rows)
    if not abs(ours - stock) < _LOSS_TOLERANCE:
        raise ValueError(f"the loss is {ours}, and stock DDP's is {stock}")
    return verbatim(output[output.index("Training on") :])


def kernels(output):
    rates = json.loads(output)
    copy = rates.pop("cudaMemcpy")
    rows = [["cudaMemcpy", f"{copy / 1e9:.0f}", "", ""]] + [
        [name, f"{rate / 1e9:.0f}", f"{rate / copy:.0%}", verdict(rate >= KERNEL_TARGET * copy)]
        for name, rate in rates.items()
    ]
    return table(["kernel", "GB/s read and written", "of the copy", "target"], rows)


def _results(output):
    # NCCL may print its version first.
    return json.JSONDecoder().raw_decode(output[output.find("{\n") :])[0]["results"]


def collectives(output):
    results = _results(output)
    header = ["bytes", "wrong", "µs", "bus GB/s"]
    rows = [
        [row["size"], row["wrong"], f"{row['time_us']:.1f}", f"{row['busbw']:.2f}"]
        for row in results
    ]
    if "torch" in results[0]:
        header += ["torch's µs", "over torch's", "target"]
        for cells, row in zip(rows, results, strict=True):
            theirs = row["torch"]["time_us"]
            ratio = row["time_us"] / theirs
            cells += [f"{theirs:.1f}", f"{ratio:.2f}", verdict(ratio <= AUTO_TARGET)]
    return table(header, rows)


def json_lines(output):
    rows = list(map(json.loads, re.findall(r"(?m)^\{.*\}$", output)))
    if not rows:
        raise ValueError("nothing was measured")
    return rows


def require_same_loss(stock, ours):
    # Under autocast, a gradient's last bit changes how later weights are rounded.
    if not abs(ours - stock) < 10 * _LOSS_TOLERANCE:
        raise ValueError(f"the loss is {ours}, and stock DDP's is {stock}")


def versus_ddp(output):
    """Raises unless both have trained the same model."""
    rows = []
    for row in json_lines(output):
        require_same_loss(*row["losses"])
        ratio = row["ours"] / row["stock"]
        times = (f"{row[way] * 1e3:.2f}" for way in ("stock", "ours"))
        rows.append([row["model"], *times, f"{ratio:.3f}", verdict(ratio <= STEP_TARGET)])
    return table(["model", "stock DDP's ms", "our ms", "over stock DDP", "target"], rows)


def document(heading, outcomes):
    rows = [[each.name, each.verdict, f"{each.seconds:.0f}"] for each in outcomes]
    sections = [f"## {each.name}\n\n{each.section}" for each in outcomes if each.section]
    # The summary comes last, where a terminal leaves it in view.
    summary = ["## Summary", heading, table(["step", "outcome", "seconds"], rows)]
    parts = ["# GPU check", *sections, *summary]
    return "\n\n".join(parts) + "\n"
