"""Turns the output of tcp_bench.py into sections of the GPU check's report."""

from check_report import json_lines, require_same_loss, table, verdict

STEP_TARGET = 2  # times as fast as stock DDP over NCCL, on a link of 1 Gbit/s
GLOO_TARGET = 2  # times as fast
FLOOR_TARGET = 1.05  # of the least time that a slowed link needs
SECONDS_TO_BLAME = 1


def training(output):
    (row,) = json_lines(output)
    require_same_loss(*row["losses"])
    gain = row["stock"] / row["ours"]
    link = f"{row['gbit']:g} Gbit/s" if row["gbit"] else "not slowed"
    times = (f"{row[way] * 1e3:.0f}" for way in ("stock", "ours"))
    target = verdict(gain >= STEP_TARGET) if row["gbit"] == 1 else "needs 1 Gbit/s"
    header = ["model", "link", "stock DDP's ms", "our ms", "times as fast", "target"]
    return table(header, [[row["model"], link, *times, f"{gain:.2f}", target]])


def all_reduce(output):
    """Raises unless the lost rank was named."""
    *sizes, failure = json_lines(output)
    if failure.get("blamed") != [1]:
        raise ValueError("the rank that left was not named")
    rows = []
    for row in sizes:
        # On a slowed link all run at its rate, so only the floor tells them apart.
        limits = {"floor": FLOOR_TARGET} if row["floor"] else {"nccl": 1, "gloo": 1 / GLOO_TARGET}
        for rival in filter(row.get, limits):
            ratio = row["ours"] / row[rival]
            times = (f"{row[way] * 1e3:.2f}" for way in ("ours", rival))
            rows.append(
                [row["size"], rival, *times, f"{ratio:.3f}", verdict(ratio <= limits[rival])]
            )
    header = ["bytes", "against", "our ms", "its ms", "over it", "target"]
    blame = f"{failure['after']:.2f} s: {verdict(failure['after'] <= SECONDS_TO_BLAME)}"
    return f"{table(header, rows)}\n\nA lost rank was named, and the stream was free, after {blame}"
