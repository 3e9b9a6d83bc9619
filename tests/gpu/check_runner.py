"""Runs the GPU check's steps, each within its time, and finds out where a step hangs."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import check_report
import psutil
import torch
from check_report import Outcome
from on_device import sharing_environment

ROOT = Path(__file__).resolve().parents[2]
_STEPS_AT_ONCE = 6
_SECONDS_FOR_STACKS = 3
# SIGABRT then prints every thread's stack, and NCCL says what went wrong.
_DIAGNOSTICS = {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1", "NCCL_DEBUG": "WARN"}


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    command: list
    # Turns the standard output into the report's section. Without it, the end of the log is shown.
    render: Callable[[str], str] | None = None
    ranks: int = 0  # copies to start as one job
    hides_sharing: bool = True  # from NCCL, if its ranks have to share a GPU
    is_needed: bool = False  # by all later steps
    shares_the_gpu: bool = False  # may run beside its neighbours that do too


def run_steps(steps, heading, report, seconds):
    """Returns whether all passed. The report is rewritten after each step."""
    deadline, outcomes, obstacle = time.monotonic() + seconds, [], None
    report.parent.mkdir(parents=True, exist_ok=True)

    def run(step):
        left = deadline - time.monotonic()
        if obstacle is None and left >= 1:
            return _run_step(step, min(step.seconds, left))
        return Outcome(step.name, f"not run: {obstacle or 'no time was left'}", 0, "")

    with concurrent.futures.ThreadPoolExecutor(_STEPS_AT_ONCE) as pool:
        for _, neighbours in itertools.groupby(steps, lambda step: step.shares_the_gpu or step):
            together = list(neighbours)
            for step, outcome in zip(together, pool.map(run, together), strict=True):
                if step.is_needed and outcome.problem:
                    obstacle = obstacle or f"{step.name} failed"
                print(f"{step.name}: {outcome.problem or 'passed'}", flush=True)
                outcomes.append(outcome)
                report.write_text(check_report.document(heading, outcomes))
    return not any(outcome.problem for outcome in outcomes)


def _run_step(step, seconds):
    start = time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("a+", errors="replace") as log,
    ):
        problem = _execute(step, seconds, output, log)
        output.seek(0)
        log.seek(0)
        printed, logged = output.read(), log.read()
    section = check_report.excerpt(printed + logged, is_failure=problem is not None)
    if step.render is not None and problem is None:
        try:
            section = step.render(printed)
        except (ValueError, KeyError) as error:
            problem = f"bad output: {error}"
    return Outcome(step.name, problem, time.monotonic() - start, section)


def _execute(step, seconds, output, log):
    """Returns what went wrong, or None."""
    deadline, processes = time.monotonic() + seconds, []
    try:
        for extra in _rank_environments(step) if step.ranks else [{}]:
            processes.append(
                subprocess.Popen(
                    step.command,
                    cwd=ROOT,
                    env=_DIAGNOSTICS | os.environ | extra,
                    stdout=log if processes or step.render is None else output,
                    stderr=log,
                    start_new_session=True,
                )
            )
        statuses = [process.wait(max(0, deadline - time.monotonic())) for process in processes]
        return next((f"exit status {status}" for status in statuses if status), None)
    except subprocess.TimeoutExpired:
        _dump_stacks([process for process in processes if process.poll() is None], log)
        return f"stopped after {seconds:.0f} s"
    except OSError as error:
        return str(error)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _dump_stacks(leaders, log):
    """All are stopped first, or one rank's end would free the others from where they hang."""
    for leader in leaders:
        os.killpg(leader.pid, signal.SIGSTOP)
    for leader in map(psutil.Process, (each.pid for each in leaders)):
        for process in [*leader.children(recursive=True), leader]:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank = process.environ().get("RANK")
                name = process.name() if rank is None else f"rank {rank}"
                print(f"\n{check_report.STACKS_OF} {name}", file=log, flush=True)
                process.rlimit(psutil.RLIMIT_CORE, (0, 0))
                process.send_signal(signal.SIGABRT)
                process.resume()
                patience = time.monotonic() + _SECONDS_FOR_STACKS
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < patience:
                    time.sleep(0.02)


def _rank_environments(step):
    ranks = step.ranks
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
    shares = step.hides_sharing and ranks > torch.cuda.device_count()
    return [
        job
        | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        | (sharing_environment(rank) if shares else {})
        for rank in range(ranks)
    ]
