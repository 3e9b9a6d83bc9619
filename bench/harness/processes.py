"""Child processes that never outlive the benchmark, however it ends."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 900

# A command, and the variables that it gets beside this process's.
Launch = tuple[Sequence[str], Mapping[str, str]]


@contextlib.contextmanager
def child(command: Sequence[str], **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """On leaving, kills the process and whatever it started."""
    # The kernel does the killing if this process is itself killed.
    guarded = ["setpriv", "--pdeathsig", "KILL", "--", *command]
    with subprocess.Popen(guarded, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_all(
    launches: Sequence[Launch], timeout: float = PATIENCE_SECONDS, capture: bool = False
) -> list[str]:
    """Runs the ranks at once, each on one thread. With `capture`, returns what each printed."""
    with contextlib.ExitStack() as stack:
        processes, outputs = [], []
        for command, variables in launches:
            if capture:
                outputs.append(stack.enter_context(tempfile.TemporaryFile("w+")))
            launch = child(
                command,
                env={**os.environ, "OMP_NUM_THREADS": "1", **variables},
                stdin=subprocess.DEVNULL,
                stdout=outputs[-1] if capture else None,
            )
            processes.append(stack.enter_context(launch))
        try:
            _wait_for_ranks(processes, timeout)
        except RuntimeError:
            sys.stderr.write("".join(map(_text_of, outputs)))
            raise
        return [_text_of(output) for output in outputs]


def _text_of(file: IO[str]) -> str:
    file.seek(0)
    return file.read()


def _wait_for_ranks(ranks: Sequence["subprocess.Popen[bytes]"], timeout: float) -> None:
    """Raises RuntimeError as soon as one fails, since the others would wait for it."""
    deadline = time.monotonic() + timeout
    while True:
        statuses = [_status(process) for process in ranks]
        for rank, status in enumerate(statuses):
            if status:
                raise RuntimeError(f"rank {rank} exited with status {status}")
        running = [rank for rank, status in enumerate(statuses) if status is None]
        if not running:
            return
        if time.monotonic() > deadline:
            raise RuntimeError(f"ranks {running} were still running after {timeout:g} s")
        time.sleep(0.05)


def _status(process: "subprocess.Popen[bytes]") -> int | None:
    # The process is not reaped, or its id could be another's by the time its group is killed.
    ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status
