"""The pair that `register_comm_hook` takes: a state and a hook."""

import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

from bucketline import _planning
from bucketline._comm import rendezvous
from bucketline._comm.launch_order import bind_launch_order
from bucketline._hook.background import Background
from bucketline._hook.checkpoint import Checkpoint
from bucketline._hook.ddp.autograd import is_accumulating_gradient, is_in_backward
from bucketline._hook.ddp.buckets import HeldFuture, ReadyBucket
from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.ddp.discovery import DdpFinder
from bucketline._hook.ddp.module import PYTHON_REDUCER, DdpModule
from bucketline._hook.hook import Hook
from bucketline._hook.record import timeline
from bucketline._hook.report.fields import IdleReport, Report
from bucketline._hook.report.reporter import Reporter
from bucketline._hook.settings import Settings

_LOG = logging.getLogger("bucketline")
_PICKLE_VERSION = 3


class HookState:
    """The options and the state of `comm_hook`, for one DDP module.

    It may be made before the process group exists, and connects in the first backward pass.
    `process_group` defaults to DDP's. No method is a collective, so one rank may call it alone.
    """

    __module__ = "bucketline"
    _is_closed: bool
    _is_idle: bool

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        plan: str | os.PathLike[str] = "auto",
        algorithm: str = "auto",
        lossless: bool | str = "auto",
        compression: str | None = None,
        error_feedback: bool | None = None,
        overlap_forward: bool = False,
        staleness: int = 0,
        correct_staleness: bool = True,
        warmup_steps: int = 10,
        grad_scaler: GradScaler | None = None,
        deterministic: bool | None = None,
        lanes: int | None = None,
        transport: str = "auto",
        gpu_transport: str = "auto",
        gpu_network: str = "auto",
        timeout: float | timedelta | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name != "self"}
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be None or a ProcessGroup that this rank is in; "
                f"got {process_group!r}"
            )
        settings = Settings.checked(**options)
        self._reset(settings, process_group)
        # Now, since DDP's own set-up is usually NCCL's first use. But not if gradients travel
        # during forward, since DDP's broadcast of the buffers would then wait for them.
        if settings.asks_for_lanes and not (settings.overlap_forward or settings.staleness):
            bind_launch_order()

    def report(self) -> Report:
        """The plan and how it is doing. Print it, or read its fields."""
        if (hook := self._hook) is None:
            return IdleReport() if self._is_idle else Report(self._loaded.steps)
        return self._reporter.report(hook)

    def save_profile(self, path: str | os.PathLike[str]) -> None:
        """Writes the measurements and the plan, for `plan=PATH` and `bucketline simulate`."""
        if self._is_idle:
            _LOG.warning("%s is not written: on one process nothing is measured", path)
            return
        if self._hook is None or (profile := self._hook.tuner.profile) is None:
            raise RuntimeError(
                "there is no profile yet; it is complete within 12 training steps"
                if isinstance(self._settings.plan, str)
                else "a run that reuses a saved plan measures no profile; use plan='auto'"
            )
        recorder = self._hook.recorder
        measured, _ = recorder.typical(recorder.under(profile.plan))
        _planning.save_profile(dataclasses.replace(profile, measured_step=measured or None), path)

    def save_timeline(self, path: str | os.PathLike[str]) -> None:
        """Writes this rank's last 100 steps as a trace that Perfetto opens, on rank 0's clock."""
        if (hook := self._hook) is None:
            _planning.save_timeline((), path, source="measured")
            return
        offset, error = hook.comparison.common_clock.offset()
        events = timeline.events(hook.recorder, hook.context.rank, offset)
        _planning.save_timeline(events, path, source="measured", clock_error=error)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's pending gradients and error feedback, after its last whole step.

        On the host it never fails for another rank's sake: it warns of what it has to leave out.
        On a GPU it waits for the device, and raises if a failure may have spoilt the weights.
        """
        may_hold_tensors = bool(self._settings.staleness or self._settings.error_feedback)
        return self._saved().to_dict(may_hold_tensors=may_hold_tensors)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes from `state_dict()`. Every rank has to load, before the same step."""
        saved = Checkpoint.from_dict(state_dict)
        if saved.pending and not self._settings.staleness:
            raise ValueError("the hook's state holds a pending gradient, which needs staleness=1")
        if saved.residuals and not self._settings.error_feedback:
            warnings.warn(
                "the hook's state holds rounding errors, which are dropped without error feedback",
                stacklevel=2,
            )
        if self._hook is None:
            self._loaded = saved
        else:
            self._hook.load(saved)

    def flush(self) -> None:
        """Waits for what is in flight, on a GPU too, and raises if it has failed.

        It applies deferred updates. The next step still delivers a stale gradient.
        """
        if self._hook is not None:
            self._hook.flush()

    def close(self) -> None:
        """Waits for what is in flight, and disconnects. Reports and saving still work."""
        if self._is_closed:
            return
        self._is_closed = True
        self._finder.stop()
        if self._hook is not None:
            self._hook.close()

    def __getstate__(self) -> dict[str, Any]:
        # Plain data, since users keep pickles, and private classes may change.
        return {
            "version": _PICKLE_VERSION,
            "options": self._settings.to_dict(),
            "state": self._saved().to_dict(),
        }

    def __setstate__(self, copied: Mapping[str, Any]) -> None:
        if copied["version"] > _PICKLE_VERSION:
            raise ValueError("this HookState was pickled by a newer Bucketline; upgrade this one")
        self._reset(Settings.from_dict(copied["options"]), None)
        self.load_state_dict(copied["state"])

    def _reset(self, settings: Settings, process_group: dist.ProcessGroup | None) -> None:
        self._settings = settings
        self._process_group = process_group
        self._loaded = Checkpoint()  # until there is a hook to take it
        self._hook: Hook | None = None
        self._reporter = Reporter(settings)
        self._finder = DdpFinder(self)
        self._finder.start()
        self._first_pass: tuple[DdpModule, list[ReadyBucket]] | None = None
        self._connecting: Background[bool] | None = None
        self._is_closed = self._is_idle = False

    def _saved(self) -> Checkpoint:
        return self._loaded.copied() if self._hook is None else self._hook.save()

    def _confirm_weights(self) -> None:
        if self._hook is not None:
            self._hook.confirm_weights()

    def _stay_idle(self) -> None:
        self._is_idle = True
        self._finder.stop()
        _LOG.info("one process without DDP: there is nothing to send")

    def _start_over(self, **changes: Any) -> None:
        """Readies the state for another DDP module, with these options changed."""
        loaded = self._loaded
        self.close()
        self._reset(dataclasses.replace(self._settings, **changes), self._process_group)
        self._loaded = loaded

    def _check(self, ddp: DistributedDataParallel) -> DdpModule:
        """Raises for what a rank can refuse alone."""
        module = DdpModule.of(ddp)
        module.check_can_serve(self._settings, self._process_group)
        self._loaded.check_fits(module)
        return module

    def _connect(self, module: DdpModule, held: list[ReadyBucket]) -> bool:
        """Returns whether the `held` buckets make a whole pass."""
        hook = Hook(module, self._settings, self._process_group)
        hook.load(self._loaded)
        if (ddp := module.bound()) is not None:
            self._finder.stop()
            hook.watch(ddp)
        try:
            return bool(held) and hook.receiver.add(held)
        finally:
            self._hook, self._loaded = hook, Checkpoint()

    def _receive_without_module(self, given: GradBucket) -> HeldFuture:
        """For a state that was registered by hand, until it is connected and knows its module."""
        if self._connecting is not None:
            self._wait_until_connected()  # the first pass has raised after its last bucket
        if (hook := self._hook) is not None:
            if hook.module.bound() is None and (ddp := self._finder.find(given.parameters())):
                hook.module.bind(ddp)
                hook.watch(ddp)
            return hook.receiver.receive(given)
        if given.index() == 0 or self._first_pass is None:
            self._first_pass = self._find_module(given), []
        module, held = self._first_pass
        held.append(bucket := ReadyBucket(given, module.process_group))
        if bucket.is_last or not is_accumulating_gradient():
            group = self._process_group or module.process_group
            # Without a store, set-up makes collectives, which must not mix with DDP's own.
            on_thread = bucket.is_last and not module.is_on_gpu and rendezvous.has_store(group)
            connect = functools.partial(self._connect, module, held)
            self._connecting = Background(connect, queue=group, on_thread=on_thread)
            bucket.future.finish_with(self._finish_first_pass, (0, module.group_name))
        return bucket.future

    def _find_module(self, first: GradBucket) -> DdpModule:
        if (ddp := self._finder.find(first.parameters())) is not None:
            return self._check(ddp)
        if is_in_backward():
            raise RuntimeError(
                "comm_hook has seen no forward pass of its DDP module; make the HookState before "
                "that pass, or use bucketline.attach(ddp)"
            )
        # This rank has no inputs at all under join().
        if (option := self._settings.option_that_needs_the_model) is not None:
            raise RuntimeError(
                f"{option} needs the DDP module, which register_comm_hook does not show to a rank "
                "that joins before its first forward pass; use bucketline.attach(ddp)"
            )
        if self._process_group is None and dist.get_pg_count() > 1:
            _LOG.warning(
                "this rank has joined before its first forward pass, so the hook assumes that DDP "
                "uses the default process group; if it does not, use bucketline.attach(ddp)"
            )
        return DdpModule(rendezvous.resolve_group(self._process_group), first.buffer().device)

    def _wait_until_connected(self) -> bool:
        connecting, self._connecting, self._first_pass = self._connecting, None, None
        return connecting is not None and connecting.result()

    @never_compiled
    def _finish_first_pass(self) -> None:
        if self._wait_until_connected() and self._hook is not None:
            self._hook.receiver.finish()


@never_compiled
def comm_hook(state: HookState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages DDP's buckets over the ranks. Failures come out of `backward()` with their type."""
    if not isinstance(state, HookState):
        raise TypeError(f"comm_hook's state must be a bucketline.HookState; got {state!r}")
    if state._is_closed:
        raise RuntimeError("the hook's state is closed, so this DDP module can train no further")
    if isinstance(bucket, tuple):
        raise ValueError(PYTHON_REDUCER)
    if (hook := state._hook) is None or hook.module.bound() is None:
        return state._receive_without_module(bucket)
    return hook.receiver.receive(bucket)


comm_hook.__module__ = "bucketline"
# functools.wraps gives a hook around ours the same names, but cannot make it this object.
vars(comm_hook)["_itself"] = comm_hook
