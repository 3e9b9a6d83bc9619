"""Nothing leaks, and running out of something is an error."""

import contextlib
import gc
import itertools
import os
import resource
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from bucketline import Communicator, Error
from bucketline._comm import rendezvous
from bucketline._comm.context import Context, Relay
from ordering import await_true
from ranks import run_ranks

MIB = 1 << 20


def _held():
    maps = Path("/proc/self/maps").read_text()
    counts = (len(list(Path("/proc/self", folder).iterdir())) for folder in ("fd", "task"))
    return (*counts, maps.count("bucketline (deleted)"))


def _memory(field):
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024


def _create_and_close():
    before, kept = _held(), []
    for round in range(200):
        comm = Communicator(transport="tcp" if round % 4 == 0 else "shm")
        work = comm.all_reduce(torch.ones(20_000), async_op=True)
        assert _held() > before
        work.wait()
        comm.close()
        kept += [comm, work]
    # A thread that has been joined stays listed for a moment.
    await_true(lambda: _held() == before)


def test_200_rounds_leave_no_descriptor_thread_or_segment():
    named = set(Path("/dev/shm").glob("*bucketline*"))
    run_ranks(2, _create_and_close)
    assert set(Path("/dev/shm").glob("*bucketline*")) == named


def _many_steps():
    with Communicator() as comm:

        def run(steps):
            for step in range(steps):
                comm.all_reduce([torch.ones(9), torch.ones(step % 4000)], lane=1, async_op=True)
                comm.broadcast(torch.ones(step % 100), root=step % 2)
                comm.barrier(lane=1)
            gc.collect()
            return _memory("VmRSS")

        settled = run(4000)
        assert run(10_000) - settled < MIB // 2


def test_memory_is_flat_over_10_000_steps():
    run_ranks(2, _many_steps)


def _threads_cpu_ticks():
    ticks = 0
    for task in Path("/proc/self/task").iterdir():
        if (task / "comm").read_text().startswith("bucketline"):
            ticks += sum(map(int, (task / "stat").read_text().split()[13:15]))
    return ticks


def _idle():
    with Communicator() as comm:
        comm.barrier(async_op=True).wait()
        before = _threads_cpu_ticks()
        time.sleep(1)
        # A thread that spun would have used a hundred.
        assert _threads_cpu_ticks() - before <= 3


def test_an_idle_communicator_sleeps():
    run_ranks(2, _idle)


def _engine_memory(transport):
    tensor = torch.ones(10 * MIB)
    Communicator().close()
    before = _memory("VmRSS")
    with Communicator(transport=transport) as comm:
        for lane, algorithm in itertools.product([0, 1], ["direct", "halving-doubling"]):
            comm.all_reduce(tensor, op="max", algorithm=algorithm, lane=lane)
        assert _memory("VmRSS") - before <= 32 * MIB


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_engine_holds_at_most_32_mib_at_8_ranks(transport):
    run_ranks(8, _engine_memory, transport)


@contextlib.contextmanager
def _limited(kind, limit):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def _descriptors_over_tcp():
    before = _held()[0]
    with Communicator(transport="tcp", lanes=4) as comm:
        idle = _held()[0] - before
        dist.barrier()
        comm.all_reduce(torch.ones(1000), algorithm="ring")
        used = _held()[0] - before
        dist.barrier()  # a rank that closes takes a descriptor from the others
    return idle, used


def test_only_the_channels_in_use_take_descriptors():
    # Seven control connections, a listener and two doorbells. Then the ring's two neighbours.
    assert run_ranks(8, _descriptors_over_tcp) == [(10, 12)] * 8


def _with_a_low_soft_limit():
    Communicator().close()
    with _limited(resource.RLIMIT_NOFILE, _held()[0] + 4), contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(Communicator(transport="tcp", lanes=4)).barrier()
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    Communicator().close()
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == before


def test_the_soft_limit_on_descriptors_is_raised_only_where_needed():
    run_ranks(3, _with_a_low_soft_limit)


def _short_of(kind):
    rendezvous._allow_descriptors = lambda count: None  # as if the hard limit were as low
    Communicator().close()
    failures = 0
    # Enough to arrive, and then for more and more of the set-up, until it succeeds.
    for spare in itertools.count(3):
        if kind == resource.RLIMIT_NOFILE:
            limit = max(int(entry.name) for entry in Path("/proc/self/fd").iterdir()) + spare
        else:
            limit = _memory("VmSize") + spare * 3 * MIB
        with _limited(kind, limit) if dist.get_rank() == 1 else contextlib.nullcontext():
            try:
                with Communicator(lanes=4) as comm:
                    comm.barrier()
                assert failures > 0
                return
            except Error as error:
                assert error.ranks in [(), (1,)], error
                failures += 1
        dist.barrier()


@pytest.mark.parametrize(
    "kind", [resource.RLIMIT_NOFILE, resource.RLIMIT_AS], ids=["files", "memory"]
)
def test_running_out_is_an_error(kind):
    run_ranks(3, _short_of, kind, timeout=100)


def _use_in_a_child(context, pending, relay, folder):
    """Its files get the numbers that the parent's descriptors had."""
    files = [(folder / f"{dist.get_rank()}-{number}").open("wb") for number in range(40)]
    for use in (lambda: context.run("barrier"), pending.wait, pending.is_completed):
        with pytest.raises(Error, match="forked child"):
            use()
    with pytest.raises(Error, match="forked child"):
        context.set_timeout(1)
    context.abort("in the child")
    # A failure of the child's own goes to every group that the relay knows.
    alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
    own = Context(alone, lanes=1, transport="auto", timeout=9, job_ranks=[0], relay=relay)
    own.abort("in the child")
    with pytest.raises(Error, match="in the child"):
        own.run("barrier")
    own.close()
    context._finalizer()  # as at exit
    context.close()
    gc.collect()
    assert not any(os.fstat(each.fileno()).st_size for each in files)


def _forks(folder):
    relay, rank, tensor = Relay(), dist.get_rank(), torch.ones(100_000)
    context = Context(None, lanes=1, transport="auto", timeout=60, job_ranks=[0, 1], relay=relay)
    context.run("all_reduce", tensor, async_op=True).get_future().wait()
    pending = context.run("recv", torch.ones(1), peer=1 - rank, async_op=True)
    dist.barrier()
    if (child := os.fork()) == 0:
        try:
            _use_in_a_child(context, pending, relay, folder)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()
    context.run("send", torch.ones(1), peer=1 - rank)
    context.run("all_reduce", tensor, async_op=True).wait()
    assert (tensor == 4).all()
    context.close()


def test_a_forked_child_gets_an_error_and_harms_nothing(tmp_path):
    run_ranks(2, _forks, tmp_path)


def _exits_without_closing():
    _exits_without_closing.comm = comm = Communicator()
    comm.all_reduce(torch.ones(4_000_000), async_op=True)


def test_exit_without_close_is_clean():
    run_ranks(3, _exits_without_closing)


def _leaves_a_daemon_in_collectives():
    comm = Communicator()

    def call_forever():
        while True:
            with contextlib.suppress(Error):
                comm.barrier()

    threading.Thread(target=call_forever, daemon=True).start()
    time.sleep(0.1)


def test_exit_is_clean_while_a_daemon_thread_calls():
    script = "import test_resources as t, torch.distributed as d\n"
    script += "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)\n"
    script += "t._leaves_a_daemon_in_collectives()"
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=120)
