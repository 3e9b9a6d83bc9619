import time
from pathlib import Path

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from bench.harness import replay
from bucketline._planning.formats.trace_file import Layer, load_layers
from ranks import run_ranks

TRACES = sorted((Path(replay.__file__).parents[1] / "traces").glob("*.csv"))
LAYERS = [Layer("a", 0.01, 0.02, 4000), Layer("pool", 0, 0.02, 0), Layer("b", 0.01, 0, 10)]


def blocking_hook(state, bucket):
    time.sleep(0.03)
    return noop_hook(state, bucket)


def replay_with_and_without_reducing():
    seconds = []
    for hook in (None, blocking_hook):
        model = replay.Replay(LAYERS, torch.distributed.get_rank())
        ddp = DistributedDataParallel(model, bucket_cap_mb=1e-6, gradient_as_bucket_view=True)
        if hook is not None:
            ddp.register_comm_hook(None, hook)
        seconds.append([model.step(ddp) for _ in range(3)][-1])
        if hook is None:
            model.check()
        with pytest.raises(RuntimeError, match="the gradient of a is"):
            model.check(staleness=int(hook is None))
    return seconds


def test_a_replay_checks_its_gradients_and_does_not_hide_a_blocking_hook():
    for plain, blocked in run_ranks(2, replay_with_and_without_reducing):
        assert plain >= 0.06
        assert blocked >= 0.06 + 0.03 + 0.02


def test_the_shipped_traces_match_their_models():
    from bench.workloads import trace_models

    assert len(TRACES) == 3
    for path in TRACES:
        with torch.device("meta"):
            model, _ = getattr(trace_models, path.stem)()
        recorded = sum(layer.bytes for layer in load_layers(path))
        assert recorded == sum(parameter.nbytes for parameter in model.parameters())
