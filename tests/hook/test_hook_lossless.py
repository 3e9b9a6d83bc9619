"""The hook's lossless coding between hosts, and what the report and the profile say of it."""

import pickle
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bucketline._planning import load_profile
from pretended_hosts import pretend_hosts
from ranks import run_ranks

TABLE_BYTES, LAYER_BYTES = 4 * 8192 * 64, 4 * 64 * 256


def _trained(distribute, steps=13, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(8192, 64), nn.Linear(64, 256, bias=False))
    ddp, optimizer = distribute(model, **options), torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = ddp(torch.randint(8192, (32,))).float().square().mean()
        loss.backward()
        optimizer.step()
    return ddp


def _bits(ddp):
    return nn.utils.parameters_to_vector(ddp.parameters()).view(torch.int32)


def _on_two_hosts(path):
    pretend_hosts("ab")
    stock, states = _trained(DistributedDataParallel), {}
    for lossless in (False, "auto", True):
        ddp = _trained(bucketline.wrap, lossless=lossless, algorithm="direct")
        assert torch.equal(_bits(ddp), _bits(stock))
        states[lossless] = bucketline.state_of(ddp)
    plain, usual, packed = (each.report() for each in states.values())

    assert plain.wire_bytes_per_step == pytest.approx(TABLE_BYTES + LAYER_BYTES, rel=0.01)
    assert usual.wire_bytes_per_step < plain.wire_bytes_per_step / 4
    assert packed.wire_bytes_per_step < 0.4 * (LAYER_BYTES + 32 * 4 * 64)
    assert packed.bytes_per_step == plain.bytes_per_step
    assert re.search(r"wire +\S+ KiB a step to other hosts, \d\d\.\d\d times fewer", str(packed))
    assert "to other hosts\n" in str(plain)
    assert pickle.loads(pickle.dumps(states[True]))._settings.lossless is True

    if dist.get_rank() == 0:
        states[True].save_profile(path)
        profile = load_profile(path)
        assert profile.network.packs
        assert profile.workload.packed == pytest.approx(packed.wire_bytes_per_step, rel=0.25)
        states[False].save_profile(path)
        assert not load_profile(path).network.packs


def test_stock_weights_from_fewer_bytes(tmp_path):
    run_ranks(2, _on_two_hosts, tmp_path / "profile.json")


def _deterministic():
    pretend_hosts("aab")
    for compression in (None, "int8"):
        options = {"steps": 3, "deterministic": True, "compression": compression}
        plain, packed = (_trained(bucketline.wrap, lossless=on, **options) for on in (False, True))
        assert torch.equal(_bits(plain), _bits(packed))
        sent = [bucketline.state_of(each).report().wire_bytes_per_step for each in (plain, packed)]
        assert sent[1] < sent[0] / 4


def test_deterministic_bits_do_not_depend_on_it():
    run_ranks(3, _deterministic)


def _on_one_host():
    report = bucketline.state_of(_trained(bucketline.wrap, steps=3)).report()
    assert report.wire_bytes_per_step == 0
    assert "wire" not in str(report)


def test_one_host_has_no_wire():
    run_ranks(2, _on_one_host)


def test_a_wrong_value_is_refused_at_once():
    with pytest.raises(ValueError, match="lossless must be 'auto', True or False; got 'on'"):
        bucketline.HookState(lossless="on")
