"""Runs the GPU check's steps, each within its time, and finds out where a step hangs."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable

import check_report
from check_needs import ROOT, lack_of
from check_report import Outcome
from held_port import hold_a_port
from sharing import sharing_environment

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
    needs: tuple[str, ...] = ()  # packages and tools
    hides_sharing: bool = True  # from NCCL, if its ranks have to share a GPU
    needs_gpu: bool = False  # the stand-in will not do


class Runner:
    """One step at a time, so that none takes another's time on the GPU."""

    def __init__(self, steps, progress, heading, report, deadline, gpus):
        self._steps, self._progress, self._gpus = steps, progress, gpus
        self._heading, self._report, self._deadline = heading, report, deadline

    def unfinished(self, steps):
        """Those that never ran, those that failed, and then those that passed on other source."""

        def urgency(step):
            outcome = self._progress.outcome_of(step.name)
            if outcome is None or outcome.is_skipped:
                return 3
            return 2 if outcome.problem else int(outcome.is_outdated)

        return sorted(filter(urgency, steps), key=urgency, reverse=True)

    def run(self, step):
        """Returns whether it passed. One that the deadline cuts short is left for the next call."""
        lacks = ["it needs a GPU"] if step.needs_gpu and not self._gpus else []
        lacks += filter(None, map(lack_of, step.needs))
        seconds = min(step.seconds, self._deadline - time.monotonic())
        if lacks:
            outcome = Outcome(step.name, ", and ".join(lacks), 0, "", is_skipped=True)
        elif seconds < 1:
            return False
        else:
            outcome = _run_step(step, seconds, self._gpus)
            if outcome.problem and seconds < step.seconds and time.monotonic() > self._deadline:
                outcome = outcome._replace(problem="this call's time ran out", is_skipped=True)
        print(f"{step.name}: {outcome.verdict}", flush=True)
        self._progress.add(outcome)
        self.write_report()
        return outcome.problem is None

    def write_report(self):
        """Returns whether no step has failed."""
        outcomes = [
            self._progress.outcome_of(step.name)
            or Outcome(step.name, "it has not had its turn", 0, "", is_skipped=True)
            for step in self._steps
        ]
        self._report.write_text(check_report.document(self._heading, outcomes))
        return not any(each.problem and not each.is_skipped for each in outcomes)


def _run_step(step, seconds, gpus):
    start = time.monotonic()
    with (
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("a+", errors="replace") as log,
    ):
        problem = _execute(step, seconds, gpus, output, log)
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


def _execute(step, seconds, gpus, output, log):
    """Returns what went wrong, or None."""
    deadline, processes, held = time.monotonic() + seconds, [], hold_a_port()
    try:
        for extra in _rank_environments(step, gpus, held.getsockname()[1]) if step.ranks else [{}]:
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
        held.close()
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _dump_stacks(leaders, log):
    """All are stopped first, or one rank's end would free the others from where they hang."""
    if lack_of("psutil"):
        return
    import psutil  # only now, since it may have been carried here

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


def _rank_environments(step, gpus, port):
    ranks = step.ranks
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
    shares = step.hides_sharing and 0 < gpus < ranks
    return [
        job
        | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        | (sharing_environment(rank) if shares else {})
        for rank in range(ranks)
    ]
