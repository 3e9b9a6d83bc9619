"""Torch.distributed's calls give Gloo's results, and what Gloo lacks gives the right ones."""

import weakref
from datetime import timedelta

import backend_calls
import backend_semantics
import pytest
import torch
import torch.distributed as dist
from backend_calls import after, whole
from beside_gloo import Comparison, run_all, scenarios_of
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import bucketline
from bucketline._backend import versions
from bucketline._backend.group import COLLECTIVES
from ranks import run_ranks

HAS_PYTHON_BACKENDS = torch.__version__ >= "2.14"
SCENARIOS = scenarios_of(backend_calls) | scenarios_of(backend_semantics)
if HAS_PYTHON_BACKENDS:
    SCENARIOS |= {scenario.__name__: scenario for scenario in backend_calls.FROM_TORCH_2_14}
RANKS = 3


@pytest.fixture(scope="module")
def comparison():
    return Comparison(RANKS, SCENARIOS)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_call_gives_gloos_result(comparison, name):
    comparison.check(name, rtol=0, atol=0)


def own(count=2):
    return torch.full((count,), dist.get_rank() + 1.0)


def averages():
    assert after(dist.all_reduce, own(), dist.ReduceOp.AVG).tolist() == [2, 2]


def scaled_sums():
    """FSDP2 uses them for a divide factor of the user's."""
    halved = dist._make_nccl_premul_sum(0.5)
    assert after(dist.all_reduce, own(), halved).tolist() == [3, 3]
    assert after(dist.reduce, own(1), 1, halved).item() == [1, 3, 3][dist.get_rank()]
    source = own(RANKS)
    with CommDebugMode():
        assert after(dist.reduce_scatter_tensor, own(1), source, halved).item() == 3
    assert source.equal(own(RANKS))


def uneven_lists():
    rank = dist.get_rank()
    gathered = after(dist.all_gather, [torch.zeros(count) for count in range(RANKS)], own(rank))
    assert [each.tolist() for each in gathered] == [[], [2], [3, 3]]
    sources = [own(count) for count in range(RANKS)]
    exchanged = after(dist.all_to_all, [torch.zeros(rank) for _ in range(RANKS)], sources)
    assert [each.tolist() for each in exchanged] == [[value] * rank for value in (1, 2, 3)]


def inputs_that_overlap():
    assert after(dist.reduce_scatter, own(), [own()] * RANKS).tolist() == [6, 6]
    tensor = own(RANKS)
    assert after(dist.all_to_all_single, tensor, tensor).tolist() == [1, 2, 3]
    assert after(dist.all_gather_into_tensor, own(6), own(1).expand(2))[::2].tolist() == [1, 2, 3]


def dtypes_that_the_core_lacks():
    for dtype in (torch.uint16, torch.uint32, torch.float8_e5m2):
        result = after(dist.all_gather_into_tensor, own(RANKS).to(dtype), own(1).to(dtype))
        assert result.float().tolist() == [1, 2, 3]


def a_gather_into_one_tensor():
    output, options = torch.zeros(RANKS), dist.GatherOptions()
    options.rootRank = 2
    dist.group.WORLD.gather_single(output, own(1), options).wait()
    assert output.tolist() == ([1, 2, 3] if dist.get_rank() == 2 else [0, 0, 0])


def coalescing_on_a_device():
    before, following = backend_calls.neighbours()
    summed, received = own(100_000), own(100_000)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.all_reduce(summed)
        dist.irecv(received, before)
        dist.isend(own(100_000), following)
    (work,) = manager.works
    assert len(work.get_future().wait()) == 3
    assert (summed == 6).all() and (received == before + 1).all()


def a_wait_that_gives_up():
    tensor = own()
    if dist.get_rank() == 0:
        work = dist.irecv(tensor, 2)
        with pytest.raises(bucketline.CollectiveTimeout) as caught:
            work.wait(timedelta(milliseconds=50))
        assert caught.value.ranks == (2,) and not work.is_completed()
    dist.barrier()
    if dist.get_rank() == 2:
        dist.send(tensor, 0)
    elif dist.get_rank() == 0:
        assert work.result()[0].tolist() == [3, 3] and work.is_completed() and work.is_success()


def bad_arguments():
    """None of them is sent, so the group goes on."""
    for words, call, *arguments in [
        ("a tensor for each of 3 ranks; got 2", dist.all_gather, [own(), own()], own()),
        ("has 1 elements, but its place in the list has 2", dist.all_gather, [own()] * 3, own(1)),
        (r"cannot split the rows of shape \[2\]", dist.all_to_all_single, own(), own()),
        ("can only be summed", dist.all_reduce, own().to_sparse(), dist.ReduceOp.MAX),
        ("float32", dist.all_reduce, own(), dist.ReduceOp.BAND),
        (
            "dense|not supported",
            dist.broadcast,
            torch.quantize_per_tensor(own(), 1, 0, torch.qint8),
            0,
        ),
        ("one item", dist.group.WORLD.allreduce, [own(), own()]),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call(*arguments)
    with pytest.raises(bucketline.MismatchError, match=r"\[2\] with 1 sparse, \[3\] with"):
        dist.all_reduce(own(2 + dist.get_rank()).to_sparse())
    averages()


def a_communicator_on_top():
    for group in (None, dist.new_group(timeout=timedelta(seconds=77))):
        with bucketline.Communicator(group) as comm:
            assert after(comm.all_reduce, own()).tolist() == [6, 6]
    assert comm._context.timeout == 77


def lazy_views():
    """Gloo loses most results that should land in such a view."""

    def results(make):
        torch.manual_seed(dist.get_rank())
        calls = backend_semantics.every_call(make, make)
        for name, (call, *tensors) in calls.items():
            if "coalesced" not in name and name != "all_gather_single":  # these are short forms
                call(*tensors).wait()
        return [tensor.clone() for tensor in tree_leaves([each[1:] for each in calls.values()])]

    wanted = results(whole)
    for negated in (
        lambda count: torch._neg_view(-whole(count)),
        lambda count: (whole(count) * -1j).conj().imag,
    ):
        torch.testing.assert_close(results(negated), wanted, rtol=0, atol=0)
    column = (own() * 1j).conj().imag.unsqueeze(-1)
    assert after(dist.all_gather_into_tensor, own(6)[:, None], column)[::2].sum() == -6
    assert after(dist.reduce_scatter_tensor, (own(1) * 1j).conj(), (own(3) * 1j).conj()) == -6j
    with CommDebugMode(), pytest.raises(ValueError, match="resolve_neg"):
        dist.all_reduce(column)


def version_counters_of_what_gloo_lacks():
    uneven, exchanged = [torch.zeros(count) for count in range(RANKS)], [own(), own(), own()]
    dist.all_gather(uneven, own(dist.get_rank()))
    dist.all_to_all(exchanged, [own(), own(), own()])
    assert all(tensor._version > 0 for tensor in uneven + exchanged)
    raised = backend_semantics.every_way(backend_semantics.raised_versions, ["plain", "mode"])
    assert all(raised[way, name] == raised["plain", name] for way, name in raised)


def tracers_that_record_or_refuse():
    summed = backend_semantics.summed_twice
    with pytest.raises(RuntimeError, match="Batching rule not implemented for c10d"):
        torch.vmap(summed)(own())
    if hasattr(torch.jit, "trace"):
        with pytest.raises(RuntimeError, match=r"Tried to trace|functional collectives"):
            torch.jit.trace(summed, own())
    for way in ({}, {"tracing_mode": "fake"}, {"pre_dispatch": True}):
        if HAS_PYTHON_BACKENDS:  # over Gloo, the graph would not wait for the call
            assert make_fx(summed, **way)(own())(own() * 2).tolist() == [25, 25]
        else:
            with pytest.raises(RuntimeError, match="functional collectives, or a newer torch"):
                make_fx(summed, **way)(own())
    for scenario in [] if HAS_PYTHON_BACKENDS else backend_calls.FROM_TORCH_2_14:
        with pytest.raises(RuntimeError, match="Could not retrieve or create the backend"):
            scenario()
    averages()


def a_finished_call_keeps_no_tensor():
    dist.all_reduce(tensor := own(), async_op=True).wait()
    reference = weakref.ref(tensor)
    del tensor
    assert reference() is None


def other_devices():
    with pytest.raises(RuntimeError, match=r"CUDA tensors only; got xpu"):
        dist.group.WORLD._get_backend(torch.device("xpu"))


BEYOND_GLOO = {
    check.__name__: check
    for check in (
        averages,
        scaled_sums,
        uneven_lists,
        inputs_that_overlap,
        dtypes_that_the_core_lacks,
        a_gather_into_one_tensor,
        coalescing_on_a_device,
        a_wait_that_gives_up,
        bad_arguments,
        a_communicator_on_top,
        lazy_views,
        version_counters_of_what_gloo_lacks,
        tracers_that_record_or_refuse,
        a_finished_call_keeps_no_tensor,
        other_devices,
    )
}


@pytest.fixture(scope="module")
def tracebacks():
    return run_ranks(RANKS, run_all, BEYOND_GLOO, backend="bucketline")


@pytest.mark.parametrize("name", BEYOND_GLOO)
def test_beyond_gloo(tracebacks, name):
    for of_a_rank in tracebacks:
        assert of_a_rank[name] is None, of_a_rank[name]


def test_no_operator_of_this_torch_is_unknown():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    schemas = [getattr(torch.ops.c10d, name[6:]).default._schema for name in names]
    with_a_group = {schema.name[6:] for schema in schemas if "ProcessGroup" in str(schema)}
    assert len(with_a_group) >= 20
    assert set(map(versions.method_for, with_a_group)) <= set(COLLECTIVES)
