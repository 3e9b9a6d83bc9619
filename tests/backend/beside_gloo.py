"""Runs the same scenarios over Gloo and over Bucketline, and compares what they return."""

import traceback

import torch
import torch.distributed as dist

from ranks import run_ranks


def scenarios_of(module):
    """The functions whose names start with `use_`. Each returns tensors, in any nesting."""
    return {name[4:]: value for name, value in vars(module).items() if name.startswith("use_")}


def run_all(scenarios, *arguments):
    """A scenario that raises has its traceback for a result, and the others still run."""
    results = {}
    for name, scenario in scenarios.items():
        torch.manual_seed(dist.get_rank())
        try:
            results[name] = scenario(*arguments)
        except Exception:
            results[name] = traceback.format_exc()
    backends = {group.name() for group in dist.distributed_c10d._world.pg_map}
    assert backends == {dist.get_backend()}
    return results


class Comparison:
    def __init__(self, world_size, scenarios, *arguments):
        self._ours, self._gloos = (
            run_ranks(world_size, run_all, scenarios, *arguments, backend=backend)
            for backend in ("bucketline", "gloo")
        )

    def check(self, name, **tolerances):
        for ours, gloos in zip(self._ours, self._gloos, strict=True):
            for result in (ours[name], gloos[name]):
                assert result is not None and not isinstance(result, str), result
            torch.testing.assert_close(ours[name], gloos[name], **tolerances)
