"""`bucketline run` starts a script as Python would, and hooks every DDP module that it makes."""

import contextlib
import copy
import functools
import inspect
import io
import pickle
import signal
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import bucketline
from bucketline import _run
from bucketline._cli import _Parser
from bucketline._cli.run import _parse
from bucketline._hook.ddp.module import DdpModule
from hook.harness import Mlp, assert_close, gradients, loss_of, seeded, train
from prerequisites import needs
from ranks import run_python, run_ranks

RUN = ("-m", "bucketline", "run")
UNHOOKED = "bucketline run: no DistributedDataParallel module was hooked"

SELF_PORTRAIT = """
import atexit, os, signal, sys
print(sys.argv, sys.path, sorted(globals()), __file__, __package__, __spec__ and __spec__.name)
print("torch" in sys.modules, sys.stdout.errors, list(map(signal.getsignal, range(1, 32))))
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals(), sys.argv))
sys.stdout.flush()
exec(sys.argv[-1])
"""


@pytest.mark.parametrize(
    ("script", "ending", "status"),
    [
        (["package/script.py"], "pass", 0),
        (["-m", "package.script"], "sys.exit(7)", 7),
        (["package/script.py"], "raise ValueError", 1),
        (["package/script.py"], "raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_a_script_runs_as_under_python(script, ending, status, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "script.py").write_text(SELF_PORTRAIT)
    words = [*script, "--json", "--help", "--", "-m", ending]
    plain, ours = (run_python(*prefix, *words, cwd=tmp_path) for prefix in ((), RUN))
    assert (ours.returncode, plain.returncode) == (status, status)
    assert ours.stdout == plain.stdout
    assert ours.stderr.count(UNHOOKED) == 1


def test_flags_become_the_hooks_options(capsys):
    flags = "--overlap-forward --no-lossless --compression bf16 --lanes=1 --timeout 2.5"
    options = {"overlap_forward": True, "lossless": False, "compression": "bf16"}
    expected = {**options, "lanes": 1, "timeout": 2.5}, ["-m", "train", "--lanes", "9"]
    assert _parse(f"{flags} -m train --lanes 9".split(), _Parser) == expected
    assert _parse(["--", "train.py", "--"], _Parser) == ({}, ["train.py", "--"])
    assert capsys.readouterr().err == ""


def test_every_option_but_the_objects_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        _parse(["--help"], _Parser)
    text = capsys.readouterr().out
    names = inspect.signature(bucketline.HookState).parameters
    without = {name for name in names if f"--{name.replace('_', '-')}" not in text}
    assert without == {"process_group", "grad_scaler"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lanes 2", "name a script"),
        ("-m", "name a script"),
        ("--overlap train.py", "unrecognized arguments: --overlap"),
        ("--error-feedback train.py", "needs compression"),
        ("--plan absent.json train.py", "which is no file"),
    ],
)
def test_bad_flags_stop_it_before_the_script(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        _parse(words.split(), _Parser)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "state"), [("--staleness 1", "pending gradient"), ("--compression int8", "rounding")]
)
def test_it_warns_of_state_that_no_checkpoint_holds(flags, state, capsys):
    _parse([*flags.split(), "train.py"], _Parser)
    assert f"checkpoints will not hold the hook's {state}" in capsys.readouterr().err


def _wide():
    """Its middle layer fills a fine bucket, and the whole not one of DDP's own."""
    return seeded(functools.partial(Mlp, width=300))


class Subclass(DistributedDataParallel):
    def __init__(self, module):
        super().__init__(module)
        self._set_static_graph()


def _outcome(ddp):
    """The gradients and weights, and DDP's buckets."""
    history, data = train(ddp, 4), ddp._get_ddp_logging_data()
    return history, data.get("rebuilt_bucket_sizes", data["bucket_sizes"])


def _with_hook(register, steps_before=0, **arguments):
    ddp = DistributedDataParallel(_wide(), **arguments)
    train(ddp, steps_before)
    register(ddp)
    return ddp


def _own_hook(ddp):
    ddp.register_comm_hook(None, allreduce_hook)


def _builtin_hook(ddp):
    ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)


def _modules_of_a_script():
    """Each case under `run` beside what it should equal, which is made before `run` is enabled."""
    stock, wrap = DistributedDataParallel, bucketline.wrap
    hooked = [
        (lambda: stock(_wide()), lambda: wrap(_wide())),
        (lambda: stock(_wide(), init_sync=False), lambda: wrap(_wide())),
        (lambda: Subclass(_wide()), lambda: wrap(_wide(), static_graph=True)),
        (lambda: stock(_wide(), bucket_cap_mb=2), lambda: wrap(_wide(), bucket_cap_mb=2)),
        (
            lambda: stock(_wide(), find_unused_parameters=True),
            lambda: wrap(_wide(), find_unused_parameters=True),
        ),
    ]
    left_alone = [
        lambda: _with_hook(_own_hook),
        lambda: _with_hook(_own_hook, static_graph=True),
        lambda: _with_hook(_own_hook, steps_before=3, gradient_as_bucket_view=True),
        lambda: _with_hook(_own_hook, init_sync=False),
        lambda: _with_hook(_builtin_hook),
        lambda: _with_hook(bucketline.attach),
        lambda: wrap(_wide(), plan="single"),
        lambda: stock(_wide(), find_unused_parameters=True, skip_all_reduce_unused_params=True),
    ]
    cases = [*hooked, *((each, each) for each in left_alone)]
    expected = [_outcome(reference()) for _, reference in cases]
    _run.enable({"timeout": 60})
    for number, ((make, _), (history, buckets)) in enumerate(zip(cases, expected, strict=True)):
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            actual = _outcome(make())
        assert_close(actual[0], history)
        assert actual[1] == buckets, number
        lines = printed.getvalue().splitlines()
        if dist.get_rank() > 0:
            assert lines == []
        elif number < len(hooked):
            assert lines[0] == "Bucketline after 4 steps"
        else:
            assert [line.partition(":")[0] for line in lines] == ["bucketline run"]
    for case in (_one_rank_refuses, _uneven_ranks, _copies, _a_hook_in_mid_step, _own_overlap):
        case()


def _one_rank_refuses():
    refusal = ValueError("not here") if dist.get_rank() == 1 else None
    with (
        mock.patch.object(DdpModule, "check_can_serve", side_effect=refusal),
        contextlib.redirect_stderr(io.StringIO()) as printed,
    ):
        ddp = DistributedDataParallel(_wide())
    train(ddp, 2)
    assert not ddp._comm_hooks
    assert printed.getvalue() == "bucketline run: Mlp trains as stock DDP: not here\n" * bool(
        refusal
    )


def _uneven_ranks():
    """Rank 0 evaluates alone, even on a module of its own, and then rank 1 has no inputs at all."""
    ddp = DistributedDataParallel(_wide())
    if dist.get_rank() == 0:
        with torch.no_grad():
            loss_of(ddp, 0)
            loss_of(DistributedDataParallel(_wide(), init_sync=False), 0)
    with ddp.join():
        for step in range(3 if dist.get_rank() == 0 else 0):
            loss_of(ddp.forward, step).backward()
    assert bucketline.state_of(ddp).report().steps == 3


def _copies():
    ddp = DistributedDataParallel(_wide())
    for twin in (copy.deepcopy(ddp), pickle.loads(pickle.dumps(ddp))):
        loss_of(twin, 0).backward()
    loss_of(ddp, 0).backward()
    assert_close(gradients(twin), gradients(ddp))
    weight = weakref.ref(ddp.module.first.weight)
    del ddp
    assert weight() is None


def _a_hook_in_mid_step():
    """The backward pass must not end as if it had averaged the gradients."""
    ddp = DistributedDataParallel(_wide())
    loss = loss_of(ddp, 0)
    _own_hook(ddp)
    with pytest.raises(RuntimeError, match="closed"):
        loss.backward()


def _own_overlap():
    """The DDP module that overlap makes for itself is not the script's."""
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        train(bucketline.wrap(_wide(), overlap_forward=True), 2)
    assert "Bucketline after" not in printed.getvalue()


def test_modules_are_hooked_as_by_wrap_or_left_as_they_are():
    run_ranks(2, _modules_of_a_script)


SPAWNER = """
import sys
import torch
import torch.distributed as dist

def train(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    for _ in range(3):
        ddp(torch.ones(2)).sum().backward()
    globals()["kept"] = ddp
    dist.barrier()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, sys.argv[1:2], 2, start_method=sys.argv[2])
"""


@needs(True, "more time")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_that_the_script_starts_get_the_hook_and_its_options(method, tmp_path):
    (script := tmp_path / "script.py").write_text(SPAWNER)
    done = run_python(*RUN, "--compression", "bf16", script, tmp_path / "store", method)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Bucketline after 3 steps") == 1, done.stderr
    assert " 12 B a step" in done.stderr  # six values of two bytes
    assert UNHOOKED not in done.stderr
