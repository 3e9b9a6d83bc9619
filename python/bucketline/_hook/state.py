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
from torch.utils.hooks import RemovableHandle

from bucketline import _planning
from bucketline._comm.launch_order import bind_launch_order
from bucketline._hook.checkpoint import Checkpoint
from bucketline._hook.ddp.arrival import Arrival, KnownArrivals, is_autograd_running
from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.ddp.discovery import find_ddp
from bucketline._hook.ddp.module import PYTHON_REDUCER, DdpModule
from bucketline._hook.hook import Hook
from bucketline._hook.observers import watch_forward
from bucketline._hook.record import timeline
from bucketline._hook.record.report import IdleReport, Report
from bucketline._hook.reporter import Reporter
from bucketline._hook.settings import Settings

_LOG = logging.getLogger("bucketline")
_PICKLE_VERSION = 2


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
        warmup_steps: int = 10,
        grad_scaler: GradScaler | None = None,
        deterministic: bool | None = None,
        lanes: int | None = None,
        transport: str = "auto",
        gpu_transport: str = "auto",
        timeout: float | timedelta | None = None,
    ) -> None:
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be None or a ProcessGroup that this rank is in; "
                f"got {process_group!r}"
            )
        settings = Settings.checked(
            plan=plan,
            algorithm=algorithm,
            lossless=lossless,
            compression=compression,
            error_feedback=error_feedback,
            overlap_forward=overlap_forward,
            staleness=staleness,
            warmup_steps=warmup_steps,
            grad_scaler=grad_scaler,
            deterministic=deterministic,
            lanes=lanes,
            transport=transport,
            gpu_transport=gpu_transport,
            timeout=timeout,
        )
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
        offset, error = hook.gauge.common_clock.offset()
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
        if self._hook is not None:
            for handle in self._forward_hooks:
                handle.remove()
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
        self._early: list[Arrival] = []  # the first pass's buckets, until it is safe to connect
        self._module: DdpModule | None = None
        self._known = KnownArrivals()
        self._forward_hooks: list[RemovableHandle] = []
        self._is_closed = self._is_idle = False

    def _saved(self) -> Checkpoint:
        return self._loaded.copied() if self._hook is None else self._hook.save()

    def _confirm_weights(self) -> None:
        if self._hook is not None:
            self._hook.confirm_weights()

    def _stay_idle(self) -> None:
        self._is_idle = True
        _LOG.info("one process without DDP: there is nothing to send")

    def _start_over(self, **changes: Any) -> None:
        """Readies the state for another DDP module, with these options changed."""
        loaded = self._loaded
        self.close()
        self._reset(dataclasses.replace(self._settings, **changes), self._process_group)
        self._loaded = loaded

    def _check(self, ddp: DistributedDataParallel) -> DdpModule:
        """What a rank can refuse alone."""
        module = DdpModule(ddp)
        module.check_can_serve(self._settings, self._process_group)
        self._loaded.check_fits(module)
        return module

    def _connect(self, module: DdpModule) -> Hook:
        hook = Hook(module, self._settings, self._process_group)
        hook.load(self._loaded)
        self._forward_hooks = watch_forward(module.ddp, hook)
        self._hook, self._module, self._loaded = hook, module, Checkpoint()
        return hook

    def _new_arrival(self, bucket: GradBucket) -> Arrival:
        arrival, module, settings = Arrival(bucket), self._module, self._settings
        # Not a buffer that DDP is about to replace, or that it has made for this call alone.
        is_lasting = is_autograd_running() and not arrival.buffer.is_sparse
        if self._hook and module and module.keeps_its_buckets and is_lasting:
            is_in_place = not (
                settings.staleness or settings.overlap_forward or module.wraps_our_hook
            )
            self._known.add(arrival, module.ddp, is_in_place=is_in_place)
        return arrival

    def _receive_unconnected(self, arrival: Arrival) -> None:
        """Connecting waits for the other ranks, so it too comes after autograd."""
        if arrival.index == 0 or self._module is None:
            self._module, self._early = self._check(find_ddp(arrival.parameters, self)), []
        self._early.append(arrival)
        if arrival.is_last or not is_autograd_running():
            module = self._module
            turn = (0, module.group_name)
            arrival.before_ddp_waits(functools.partial(self._catch_up, module), turn)

    @never_compiled
    def _catch_up(self, module: DdpModule) -> None:
        early, self._early = self._early, []
        hook = self._connect(module)
        for arrival in early:
            hook.receive(arrival)
        # A hook around ours may be waiting for the last future, in the middle of the pass.
        if early[-1].future.finish is not None and is_autograd_running():
            early[-1].future.finish()


@never_compiled
def comm_hook(state: HookState, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages DDP's buckets over the ranks. Failures come out of `backward()` with their type."""
    if not isinstance(state, HookState):
        raise TypeError(f"comm_hook's state must be a bucketline.HookState; got {state!r}")
    if state._is_closed:
        raise RuntimeError("the hook's state is closed, so this DDP module can train no further")
    if isinstance(bucket, tuple):
        raise ValueError(PYTHON_REDUCER)
    arrival = state._known.find(bucket) or state._new_arrival(bucket)
    if state._hook is None:
        state._receive_unconnected(arrival)
    else:
        state._hook.receive(arrival)
    return arrival.future


comm_hook.__module__ = "bucketline"
# functools.wraps gives a hook around ours the same names, but cannot make it this object.
vars(comm_hook)["_itself"] = comm_hook
