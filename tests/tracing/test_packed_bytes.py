import pytest
import torch
from torch import nn

import bucketline
from bucketline._comm.packing import packed_bytes
from bucketline._planning.formats.trace_file import load_layers


def test_a_trace_says_how_well_each_gradient_packs(tmp_path):
    parts = {"table": nn.Embedding(20_000, 64), "cast": nn.Linear(64, 512)}
    model = nn.ModuleDict({**parts, "dense": nn.Linear(512, 64), "unused": nn.Linear(64, 64)})

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            hidden = model.cast(model.table(torch.arange(0, 20_000, 101)))
        model.dense(hidden.float()).square().sum().backward()
        # Neither may count, since DDP sends the gradients first.
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        model.dense.zero_grad()

    bucketline.record_trace(model, step, tmp_path / "layers.csv")
    layers = load_layers(tmp_path / "layers.csv")
    left = {each.name: each.packed / each.bytes for each in layers if "weight" in each.name}
    expected = {"table": 0.004, "cast": 11 / 32, "dense": 27 / 32, "unused": 0}
    assert left == pytest.approx({f"{k}.weight": v for k, v in expected.items()}, abs=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_a_large_tensor_is_sampled_from_end_to_end(dtype):
    tensor = torch.randn(1_000_003, dtype=dtype)
    whole = packed_bytes(tensor)
    assert 0.6 * tensor.nbytes < whole < 0.93 * tensor.nbytes
    tensor[: len(tensor) * 3 // 4] = 0
    assert packed_bytes(tensor) == pytest.approx(whole / 4, rel=0.05)


def test_tensors_that_are_tiny_or_have_gaps():
    assert [packed_bytes(each) for each in (torch.ones(0), torch.ones(()))] == [0, 4]
    assert packed_bytes(torch.zeros(8192)[::2]) < 32
