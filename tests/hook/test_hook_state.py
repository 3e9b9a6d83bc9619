"""Options, copies, refusals and the state's lifetime."""

import copy
import datetime
import gc
import io
import os
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer as optimizers

import bucketline
from bucketline._microbenchmark.job import group_over
from hook.harness import (
    WAYS,
    Mlp,
    assert_close,
    hooked,
    seeded,
    train,
    watching_all_reduces,
)
from ranks import run_ranks


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"plan": "wfpb"}, ValueError, "'wfbp'.*or the path of a saved profile; got 'wfpb'"),
        ({"plan": 3}, TypeError, "plan must be"),
        ({"plan": __file__}, ValueError, "test_hook_state.py"),
        ({"algorithm": "star"}, ValueError, "algorithm must be one of"),
        ({"algorithm": "ring", "compression": "int8"}, ValueError, "needs algorithm"),
        ({"algorithm": "ring", "deterministic": True}, ValueError, "needs deterministic=False"),
        ({"compression": "int3"}, ValueError, "compression must be one of"),
        ({"error_feedback": True}, ValueError, "needs compression"),
        ({"deterministic": "yes"}, TypeError, "True, False or None"),
        ({"staleness": 2}, ValueError, "staleness must be from 0 to 1"),
        ({"warmup_steps": -1}, ValueError, "warmup_steps must be at least 0"),
        ({"grad_scaler": 1024}, TypeError, "GradScaler"),
        ({"lanes": 0}, ValueError, "lanes must be"),
        ({"transport": "udp"}, ValueError, "transport must be"),
        ({"timeout": 0}, ValueError, "timeout must be"),
        ({"process_group": "world"}, TypeError, "process_group must be"),
        ({"compresion": "int8"}, TypeError, "compresion"),
    ],
)
def test_a_bad_option_is_refused_before_there_is_a_process_group(options, error, message):
    with pytest.raises(error, match=message):
        bucketline.HookState(**options)


def test_wrap_and_attach_say_what_they_take():
    with pytest.raises(TypeError, match=r"'stalenes' is neither.*staleness"):
        bucketline.wrap(Mlp(), stalenes=1)
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        bucketline.wrap(Mlp)
    with pytest.raises(TypeError, match=r"'bucket_cap_mb' is none of the hook's.*DDP's own"):
        bucketline.attach(Mlp(), bucket_cap_mb=1)
    for function in (bucketline.attach, bucketline.state_of):
        with pytest.raises(TypeError, match="takes a DistributedDataParallel module; got list"):
            function([])


def _not_ddp():
    for function in (bucketline.attach, bucketline.state_of):
        with pytest.raises(TypeError, match=r"got Mlp.*bucketline\.wrap\(module\)"):
            function(Mlp())
    with pytest.raises(TypeError, match=r"got ModuleDict\. Pass its submodule student"):
        bucketline.attach(torch.nn.ModuleDict({"student": DistributedDataParallel(Mlp())}))


def test_among_several_processes_a_plain_module_is_refused(monkeypatch):
    run_ranks(2, _not_ddp)
    # As under torchrun, before the process group exists.
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(TypeError, match="once the process group exists"):
        bucketline.attach(Mlp())


def test_on_one_process_a_plain_module_gets_a_warning_and_an_idle_state(tmp_path, caplog):
    model = Mlp()
    with pytest.warns(UserWarning, match=r"stays idle.*got Mlp.*bucketline\.wrap\(module\)"):
        state = bucketline.attach(model, staleness=1)
    assert bucketline.state_of(model) is state
    assert state.report().steps == 0 and "is idle" in str(state.report())
    state.load_state_dict(state.state_dict())
    state.save_profile(tmp_path / "profile.json")
    assert "profile.json is not written" in caplog.text and not any(tmp_path.iterdir())
    state.close()
    with pytest.raises(ValueError, match="staleness must be"):
        bucketline.attach(model, staleness=2)


def test_a_state_that_never_ran_can_be_asked_and_closed(tmp_path):
    state = bucketline.HookState()
    assert "no plan yet" in str(state.report())
    assert state.state_dict()["steps"] == 0
    with pytest.raises(RuntimeError, match="no profile yet"):
        state.save_profile(tmp_path / "profile.json")
    state.flush()
    state.close()


def _made_early(state):
    ddp = DistributedDataParallel(seeded(Mlp), bucket_cap_mb=1e-6)
    ddp.register_comm_hook(state, bucketline.comm_hook)
    train(ddp, 3)
    assert bucketline.state_of(ddp) is state
    # Frameworks wrap the model anew for a second run, and register the same state.
    model = ddp.module
    del ddp
    gc.collect()
    ddp = DistributedDataParallel(model, bucket_cap_mb=1e-6)
    ddp.register_comm_hook(state, bucketline.comm_hook)
    expected = train(DistributedDataParallel(copy.deepcopy(model)))
    assert_close(train(ddp), expected)
    return state.report().steps, state.report().collectives_per_step


def test_a_state_made_before_the_process_group_is_pickled_to_the_ranks():
    assert run_ranks(2, _made_early, bucketline.HookState(plan="wfbp")) == [(9, 6)] * 2


def _copies():
    ddp = hooked(seeded(Mlp), staleness=1, warmup_steps=1)
    train(ddp, 3)
    state, file = bucketline.state_of(ddp), io.BytesIO()
    torch.save(ddp, file)
    assert b"bucketline._" not in file.getvalue()
    for twin in (copy.deepcopy(ddp), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        expected = train(DistributedDataParallel(copy.deepcopy(ddp.module)), 2)
        with watching_all_reduces(ddp) as calls:
            assert_close(train(twin, 2), expected)
        assert calls == []
        with pytest.raises(ValueError, match="a copy of a DDP module calls no comm hook"):
            bucketline.state_of(twin)
        attached = bucketline.attach(twin)
        train(twin, 2)
        assert bucketline.state_of(twin) is attached
        assert attached.report().steps == 2
    assert_close(
        pickle.loads(pickle.dumps(state)).state_dict()["pending"], state.state_dict()["pending"]
    )
    train(ddp, 1)
    assert state.report().steps == 4


def test_a_copy_of_the_module_leaves_the_original_alone():
    run_ranks(2, _copies)


@pytest.mark.parametrize(
    ("version", "given", "loaded"),
    [
        (1, {"correct_staleness": False, "lanes": 3, "timeout": 600}, "hook_state_v1.pt"),
        (2, {"correct_staleness": False}, "hook_state_v1.pt"),
        (3, {}, "hook_state_v3.pt"),
    ],
)
def test_a_state_pickled_by_each_version_still_loads(version, given, loaded):
    samples = Path(__file__).parents[1] / "samples"
    options = {"staleness": 1, "compression": "int8", **given}
    fresh = bucketline.HookState(plan=samples / "profile-v1.json", **options)
    state = torch.load(samples / f"pickled_hook_state_v{version}.pt", weights_only=False)
    assert state._settings == fresh._settings
    saved = torch.load(samples / loaded)
    for part in ("pending", "offsets", "residuals"):
        assert_close(state.state_dict()[part], saved.get(part, {}))
    with pytest.raises(ValueError, match="pickled by a newer Bucketline"):
        fresh.__setstate__(state.__getstate__() | {"version": 4})


def _sharded():
    from torch.distributed.fsdp import fully_shard

    model = Mlp()
    fully_shard(model.middle, mesh=dist.init_device_mesh("cpu", (2,)))
    for function in (bucketline.wrap, bucketline.attach, bucketline.state_of):
        with pytest.raises(TypeError, match="The hook is for DDP") as caught:
            function(model)
        assert "use bucketline.wrap" not in str(caught.value)


def test_a_model_under_fsdp_is_told_that_the_hook_is_for_ddp():
    run_ranks(2, _sharded)


def _timeouts():
    patient = dist.new_group(timeout=datetime.timedelta(hours=2))
    assert bucketline.Communicator(patient)._context.timeout == 7200
    for options, seconds in (({}, 7200), ({"timeout": 5}, 5)):
        ddp = bucketline.wrap(Mlp(), process_group=patient, **options)
        assert bucketline.state_of(ddp)._hook.context.timeout == seconds
    bare = group_over(patient.get_group_store(), "bare", dist.get_rank(), 2)
    assert bucketline.Communicator(bare)._context.timeout == 600

    dist.barrier()
    with bucketline.Communicator(dist.new_group(timeout=datetime.timedelta(seconds=3))) as comm:
        if comm.rank == 0:
            with pytest.raises(bucketline.CollectiveTimeout, match="after 3 s"):
                comm.barrier()
        dist.barrier()


def test_the_timeout_is_the_process_groups_unless_one_is_given():
    run_ranks(2, _timeouts)


def _refusals():
    skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    for way in WAYS:
        with pytest.raises(ValueError, match="skip_all_reduce_unused_params"):
            train(hooked(Mlp(), way, skipping))
        with (
            torch._dynamo.config.patch(optimize_ddp="python_reducer"),
            pytest.raises(ValueError, match="python_reducer"),
        ):
            train(hooked(Mlp(), way))
    with pytest.raises(ValueError, match="needs the model on a CUDA device"):
        hooked(Mlp(), algorithm="nccl")

    from torch.distributed.optim import _apply_optimizer_in_backward

    model = Mlp()
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1})
    with pytest.raises(ValueError, match="an optimizer that runs in backward"):
        hooked(model)

    ddp = DistributedDataParallel(Mlp())
    with pytest.raises(ValueError, match="lacks Bucketline's hook"):
        bucketline.state_of(ddp)
    with pytest.raises(TypeError, match=r"bucketline\.attach\(ddp\) instead"):
        bucketline.wrap(ddp)
    ddp.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ValueError, match="has a comm hook already"):
        bucketline.attach(ddp)

    for state, error, message in (
        (None, TypeError, "must be a bucketline.HookState"),
        (bucketline.state_of(first := hooked(Mlp())), ValueError, "a HookState of its own"),
    ):
        ddp = DistributedDataParallel(Mlp())
        ddp.register_comm_hook(state, bucketline.comm_hook)
        with pytest.raises(error, match=message):
            train(ddp)
    del first


def test_what_cannot_work_is_refused_with_a_message():
    run_ranks(2, _refusals)


def _lifetime():
    def resources():
        return len(os.listdir("/proc/self/fd")), len(optimizers._global_optimizer_pre_hooks)  # noqa: PTH208

    train(hooked(Mlp()), 2)
    gc.collect()
    before = resources()
    ddp = hooked(Mlp(), staleness=1, warmup_steps=1)
    train(ddp, 2)
    assert resources() > before
    state = bucketline.state_of(ddp)
    state.close()
    state.close()
    assert resources() == before
    assert state.state_dict()["pending"] and state.report().steps == 2
    with pytest.raises(RuntimeError, match="state is closed"):
        train(ddp, 1)

    ddp = hooked(Mlp(), staleness=1, warmup_steps=1)
    train(ddp, 2)
    state = weakref.ref(bucketline.state_of(ddp))
    del ddp
    gc.collect()
    assert (state(), resources()) == (None, before)

    gc.disable()  # no cycle may keep the connections open, even in the middle of profiling
    train(ddp := hooked(Mlp()), 4)
    context = weakref.ref(bucketline.state_of(ddp)._hook.context)
    module = weakref.ref(ddp)
    del ddp
    assert context() is None or module() is not None


def test_closing_or_dropping_the_module_frees_everything():
    run_ranks(2, _lifetime)
