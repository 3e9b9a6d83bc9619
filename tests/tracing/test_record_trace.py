import copy
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bucketline
from bucketline._planning.formats.trace_file import device_of, load_trace
from bucketline._tracing import passes

approx = pytest.approx


@pytest.fixture
def record(tmp_path):
    def run(model, step):
        bucketline.record_trace(model, step, tmp_path / "trace.csv")
        workload = load_trace(tmp_path / "trace.csv")
        return workload, {bucket.name: bucket for bucket in workload.buckets}

    return run


@pytest.fixture
def spend(monkeypatch):
    """A function of a tensor that takes given times in forward and backward, on a made-up clock."""
    now = [0.0]

    class Clock:
        def now(self):
            return now[0]

        def seconds(self, earlier, later):
            return later - earlier

    def advance(seconds):
        now[0] += seconds

    def spend(x, forward, backward):
        advance(forward)
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda _: advance(backward))
        return x

    monkeypatch.setattr(passes, "clock_for", lambda device: Clock())
    return spend


def test_times_bytes_and_dtypes_land_on_the_right_parameters(record, spend):
    model = nn.ModuleDict(
        {
            "head": nn.Linear(3, 5, bias=False),
            "unused": nn.Linear(2, 2, bias=False),
            "frozen": nn.Linear(3, 3).requires_grad_(False),
            "narrow": nn.Linear(3, 3, bias=False, dtype=torch.bfloat16),
            "embedding": nn.Embedding(5, 3),
            "wide": nn.Linear(3, 3, bias=False, dtype=torch.float64),
        }
    )
    model.head.weight = model.embedding.weight

    def step():
        dtype = model.wide.weight.dtype  # not a use
        x = spend(model.embedding(spend(torch.arange(4), 1, 0)), 2, 20)
        x = spend(model.narrow(model.frozen(x).bfloat16()), 3, 30)
        x = spend(x.to(dtype) @ model.wide.weight.T, 4, 40)
        spend(model.head(x.float()).sum(), 5, 50).backward()
        spend(torch.ones(1), 6, 0)

    workload, _ = record(model, step)
    assert (workload.forward, workload.backward, workload.rest) == approx((15, 140, 6))
    assert [(b.name, b.bytes, b.dtype, b.needed, b.ready) for b in workload.buckets] == [
        ("unused.weight", 16, "float32", approx(15), 0),
        ("wide.weight", 72, "float64", approx(6), approx(90)),
        ("narrow.weight", 18, "bfloat16", approx(3), approx(120)),
        ("head.weight", 60, "float32", approx(1), approx(140)),
    ]


def test_a_use_is_never_recorded_later_than_it_was(record, spend):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "abc"})

    def step():
        x = spend(model.a(torch.ones(2)), 1, 1)
        with torch.no_grad():
            model.c.weight.norm()
        x = spend(model.b(spend(x, 1, 1)), 1, 1)
        spend(model.c(x), 1, 1).sum().backward()

    _, buckets = record(model, step)
    assert [buckets[f"{name}.weight"].needed for name in "abc"] == approx([0, 1, 1])


def test_gradients_that_come_all_at_once_leave_backward_its_time(record, spend):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in "ab"})

    def step():
        # As with a compiled graph, only the watched steps compute layer by layer.
        is_watched = torch.overrides.has_torch_function((model.a.weight,))
        x = spend(model.a(torch.ones(2)), 5, 19 if is_watched else 0)
        spend(model.b(x), 5, 1 if is_watched else 20).sum().backward()

    workload, buckets = record(model, step)
    assert (workload.forward, buckets["b.weight"].ready) == approx((10, 20))


def test_real_time_is_measured_and_the_device_is_named(record, tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))

    def step():
        x = model[0](torch.ones(2))
        time.sleep(0.01)
        x.register_hook(lambda _: time.sleep(0.02))
        model[1](x).sum().backward()

    workload, buckets = record(model, step)
    assert workload.forward + buckets["1.weight"].ready >= 0.01
    assert workload.forward + buckets["0.weight"].ready >= 0.03
    assert device_of((tmp_path / "trace.csv").read_text()).startswith("cpu (")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("kind", ["reentrant", "checkpoint", "lazy", "script", "compiled", "lstm"])
def test_other_kinds_of_model(record, kind):
    if kind == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    last = (
        nn.LSTM(4, 4) if kind == "lstm" else nn.LazyLinear(4) if kind == "lazy" else nn.Linear(4, 4)
    )
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(last) if kind == "script" else last)
    call = torch.compile(model, backend="eager") if kind == "compiled" else model

    def step():
        x = torch.ones(2, 4, requires_grad=True)
        if kind in ("reentrant", "checkpoint"):
            return checkpoint(model, x, use_reentrant=kind == "reentrant").sum().backward()
        return call(x)[0].sum().backward()

    workload, buckets = record(model, step)
    assert {name: bucket.bytes for name, bucket in buckets.items()} == {
        name: parameter.nbytes for name, parameter in model.named_parameters()
    }
    assert workload.compute > 0 and workload.buckets[-1].name.startswith("0.")


def test_a_sparse_gradient_counts_its_values(record):
    model = nn.Embedding(1000, 8, sparse=True)
    workload, _ = record(model, lambda: model(torch.arange(3)).sum().backward())
    assert workload.bytes == 3 * 8 * 4


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(record, fails):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    gradient = model[0].bias.grad = torch.ones(4)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    def step():
        assert torch.autograd.backward.__module__ == "torch.autograd"
        torch.autograd.backward(model(torch.randn(8, 4)).sum())
        if fails:
            raise KeyError("the user's own")

    if fails:
        with pytest.raises(KeyError, match="the user's own"):
            record(model, step)
    else:
        record(model, step)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[0].bias.grad is gradient and gradient.tolist() == [1] * 4
    assert model[0].weight.grad is None and not model[0].weight._post_accumulate_grad_hooks
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_the_optimizers_step_is_timed_and_undone(record, spend, has_stepped):
    class Slow(torch.optim.AdamW):
        def step(self):
            spend(torch.ones(1), 7, 0)
            torch.optim.AdamW.step(self)

    model = nn.Linear(2, 2)
    optimizer = Slow(model.parameters())

    def step():
        spend(model(torch.ones(2)), 1, 2).sum().backward()
        spend(torch.ones(1), 3, 0)  # as clipping does
        optimizer.step()
        optimizer.zero_grad()

    if has_stepped:
        step()
    weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    workload, _ = record(model, step)
    assert (workload.backward, workload.rest, workload.update) == approx((2, 10, 7))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)


def _backward(model):
    model(torch.ones(2)).sum().backward()


@pytest.mark.parametrize(
    ("model", "step", "message"),
    [
        (nn.Linear(2, 2), lambda model: model(torch.ones(2)).sum(), "and did not"),
        (nn.Linear(2, 2), lambda model: [_backward(model) for _ in range(3)], "did so 3 times"),
        (nn.Linear(2, 2), lambda model: _backward(nn.Linear(2, 2)), "gave no parameter"),
        (nn.Linear(2, 2).requires_grad_(False), _backward, "requires a gradient"),
        (nn.Linear(2, 2, device="meta"), _backward, "one CUDA device; got meta"),
    ],
)
def test_a_mistake_is_explained_and_the_old_trace_is_kept(tmp_path, model, step, message):
    (path := tmp_path / "trace.csv").write_text("old")
    with pytest.raises(ValueError, match=message):
        bucketline.record_trace(model, lambda: step(model), path)
    assert path.read_text() == "old"


def test_bad_arguments_are_refused_before_any_step(tmp_path):
    model = nn.Linear(2, 2)
    for arguments, error in [
        ((pytest.fail, model, tmp_path / "t.csv"), TypeError),
        ((model, torch.ones(()), tmp_path / "t.csv"), TypeError),
        ((model, pytest.fail, tmp_path), IsADirectoryError),
        ((model, pytest.fail, tmp_path / "no" / "t.csv"), FileNotFoundError),
    ]:
        with pytest.raises(error):
            bucketline.record_trace(*arguments)


def test_a_model_in_ddp_is_refused(tmp_path):
    class Unconnected(nn.parallel.DistributedDataParallel):
        __init__ = nn.Module.__init__

    with pytest.raises(ValueError, match="before wrapping it in DDP"):
        bucketline.record_trace(Unconnected(), print, tmp_path / "t.csv")
