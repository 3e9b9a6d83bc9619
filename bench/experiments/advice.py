"""Follows each piece of the report's advice, and compares the step with its prediction.

    python -m bench.experiments.advice [SETTING ...]

It needs root, for the emulated cluster. It fails if following some advice gains nothing, or gives
a step that is more than 10% from the predicted one. Turning staleness off makes the gradients
exact, and may cost 3%.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness.advice_job import Job, follow_advice
from bench.harness.cluster import Cluster
from bench.harness.tables import Row, print_table
from bench.workloads.scenarios import fit

_TRACES = Path(__file__).parents[1] / "traces"
_COMPUTE = 0.15
_TOLERANCE = 0.1


class _Setting(NamedTuple):
    hosts: tuple[int, ...]  # the ranks of each
    gbit: float | None
    job: Job


def _replay(trace: str, hosts: tuple[int, ...], gbit: float, wire: float, **on: Any) -> _Setting:
    """A flat ring would take `wire` times as long as compute."""
    scenario = fit(_TRACES / f"{trace}.csv", wire, _COMPUTE, gbit, ranks=sum(hosts))
    return _Setting(hosts, scenario.gbit, Job(scenario.layers, on))


def _settings() -> dict[str, _Setting]:
    idle_cores = _replay("resnet", (2,), 1000, 1).job
    return {
        "local": _Setting((2,), None, Job((1024, 16))),
        "local-int8": _Setting((2,), None, Job((1024, 16), {"compression": "int8"})),
        "local-stale": _Setting((2,), None, Job((1024, 16), {"staleness": 1})),
        "local-replay": _Setting((2,), None, idle_cores),
        "2-hosts-real": _Setting((1, 1), 0.5, Job((512, 256))),
        "2-hosts-single": _replay("resnet", (1, 1), 0.5, 0.4, plan="single"),
        "2-hosts-fast": _replay("lstm", (1, 1), 1.5, 1),
        "3-hosts-tree": _replay("lstm", (1, 1, 1), 0.3, 0.3, algorithm="tree"),
        "3-hosts": _replay("resnet", (1, 1, 1), 0.1, 2),
        "4-hosts": _replay("transformer", (1, 1, 1, 1), 0.3, 1),
        "4-hosts-coarse": _replay("resnet", (1, 1, 1, 1), 0.3, 0.6, bucket_cap_mb=25),
        "2x2-overlap": _replay("resnet", (2, 2), 0.2, 2.5, overlap_forward=True),
    }


def _judged(name: str, row: Row) -> Row:
    if not row["advice"]:
        blanks = dict.fromkeys(("predicted", "after", "gain", "error", "holds"), "")
        return {"setting": name, **row, "advice": "none", **blanks}
    before, predicted, after = (float(row[key]) for key in ("before", "predicted", "after"))
    error = after / predicted - 1
    allowed = before * (1.03 if row["advice"] == "staleness=0" else 1)
    holds = "yes" if after < allowed and abs(error) <= _TOLERANCE else "NO"
    return {
        "setting": name,
        **row,
        "gain": before / after,
        "error": f"{error:+.1%}",
        "holds": holds,
    }


def main() -> int:
    settings = _settings()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="SETTING", help=", ".join(settings))
    parser.add_argument("--seconds", type=float, default=1.5, help="for which steps are timed")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for reports and timelines")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - settings.keys():
        parser.error(f"there is no setting {min(unknown)}; choose from {', '.join(settings)}")
    if not 0 < arguments.seconds < math.inf:
        parser.error("--seconds must be above 0")
    rows = []
    for name in arguments.names or settings:
        hosts, gbit, job = settings[name]
        keep = arguments.keep and arguments.keep / name
        with Cluster(hosts, gbit) as cluster:
            found = follow_advice(cluster, job, arguments.seconds, keep)
        rows += [_judged(name, row) for row in found]
    print_table(rows)
    return int(any(row["holds"] == "NO" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
