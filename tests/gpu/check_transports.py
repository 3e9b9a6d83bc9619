"""Turns what transport_bench.py prints into a section of the report, with its targets."""

import json

from check_report import table, verdict

_TARGETS_FROM = 16 << 20
_OVER_GLOO = 3.0  # where the ranks share a GPU
_OF_PINNED_COPY = 0.8  # through host slots
_OF_PEER_COPY = 0.9  # for a chain broadcast between GPUs, at the largest size
_CAUTION = (
    "The ranks share one GPU and take turns on it, and NCCL goes through sockets. So this shows "
    "nothing of a link's speed, of NCCL's, or of what a matrix product would lose on its own GPU."
)


def render(output):
    # NCCL and Gloo print lines of their own.
    job, *lines = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    times = {}
    for line in (each for each in lines if "seconds" in each):
        times.setdefault((line["collective"], line["size"]), {})[line["way"]] = line["seconds"]
    if not any("slots" in way for each in times.values() for way in each):
        raise ValueError(f"neither kind of slot works: {' '.join(_problems(lines))}")
    copies = f"A copy to or from pinned memory moves {job['pinned_rate'] / 1e9:.1f} GB/s"
    if not job["shared"]:
        copies += f", and one between two GPUs {job['peer_rate'] / 1e9:.1f} GB/s"
    return "\n\n".join(
        [
            *([_CAUTION] if job["shared"] else []),
            *_problems(lines),
            f"{copies}.",
            _rates(times),
            table(["target", "measured", "wanted", ""], _targets(job, times)),
            _slowdowns(line for line in lines if "product_alone" in line),
        ]
    )


def _problems(lines):
    return [f"No {line['way']}. {line['problem']}" for line in lines if "problem" in line]


def _name(collective, size):
    return f"{collective} of {size / 2**20:g} MiB"


def _rates(times):
    ways = list(next(iter(times.values())))
    rows = [
        [_name(collective, size), *(f"{size / seconds[way] / 1e9:.2f}" for way in ways)]
        for (collective, size), seconds in times.items()
    ]
    return table(["GB/s of the tensor", *ways], rows)


def _targets(job, times):
    rows, ranks, largest = [], job["ranks"], max(size for _, size in times)

    def judge(words, ratio, wanted):
        rows.append([words, f"{ratio:.2f}", wanted, verdict(ratio >= wanted)])

    for (collective, size), seconds in times.items():
        if size < _TARGETS_FROM:
            continue
        name, by_device = _name(collective, size), seconds.get("device slots")
        if by_device and job["shared"]:
            judge(f"{name}: device slots over Gloo", seconds["Gloo"] / by_device, _OVER_GLOO)
        elif by_device and (collective, size) == ("broadcast", largest):
            share = size / by_device / job["peer_rate"]
            judge(f"{name}: device slots over the peer copy", share, _OF_PEER_COPY)
        if by_host := seconds.get("host slots"):
            share = (
                size * _crossings(collective, ranks, job["shared"]) / by_host / job["pinned_rate"]
            )
            judge(f"{name}: host slots over the pinned copy", share, _OF_PINNED_COPY)
    return rows


def _crossings(collective, ranks, shared):
    """How often the tensor has to leave the busiest GPU."""
    if collective == "broadcast":
        return ranks - 1 if shared else 1
    return 2 * (ranks - 1) / (1 if shared else ranks)


def _slowdowns(lines):
    header = ["beside all-reduces by", "ms a matrix product", "slower by", "ms an all-reduce"]
    rows = [
        [
            line["way"],
            f"{line['product_beside'] * 1e3:.2f}",
            f"{line['product_beside'] / line['product_alone'] - 1:.1%}",
            f"{line['all_reduce_beside'] * 1e3:.2f}",
        ]
        for line in lines
    ]
    return table(header, rows)
