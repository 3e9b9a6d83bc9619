"""Bucketline for Lightning. Importing this registers `Trainer(strategy="bucketline")`."""

import contextlib
import warnings
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from torch.nn.parallel import DistributedDataParallel

from bucketline._hook import HookState, attach, without_ddp
from bucketline._hook.wrapping import bucket_cap_mb, split_options
from bucketline._options import check_timeout
from bucketline.integrations._late_average import LateAverage

__all__ = ["BucketlineStrategy"]

_CHECKPOINT_KEY = "bucketline"


class BucketlineStrategy(DDPStrategy):
    """DDPStrategy with fine buckets and the hook, whose state goes into Lightning's checkpoints.

    It takes the options of `bucketline.HookState` and the keyword arguments of `DDPStrategy`.
    """

    def __init__(self, **options: Any) -> None:
        self._hook_options, others = split_options(options, DDPStrategy)
        HookState(**self._hook_options)  # checks them before any process is started
        if any(
            name.startswith("ddp_comm_") and value is not None for name, value in others.items()
        ):
            raise ValueError("BucketlineStrategy brings its own comm hook, and DDP allows only one")
        if options.get("timeout") is not None:
            others["timeout"] = timedelta(seconds=check_timeout(options["timeout"]))
        super().__init__(**others)
        self._hook_state: HookState | None = None
        self._late_averages: list[LateAverage] = []

    # DDPStrategy's own place for registering hooks does nothing on CPUs.
    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        cap = bucket_cap_mb(HookState(**self._hook_options), self.root_device)
        self._ddp_kwargs.setdefault("bucket_cap_mb", cap)
        ddp = super()._setup_model(model)
        scaler = getattr(self.precision_plugin, "scaler", None)
        self._hook_state = attach(ddp, **{"grad_scaler": scaler, **self._hook_options})
        without_ddp.STATES[model] = self._hook_state  # for state_of(), also once fit() has ended
        module = self.lightning_module
        if (
            self._hook_options.get("overlap_forward")
            and module is not None
            and module.automatic_optimization
        ):
            callbacks: Any = vars(module.trainer)["callbacks"]
            self._late_averages = [
                LateAverage(each) for each in filter(LateAverage.serves, callbacks)
            ]
        return ddp

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        for each in self._late_averages:
            each.catch_up()
        super().pre_backward(closure_loss)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        state = self._hook_state
        if state is not None:
            state._confirm_weights()
        if state is not None and "optimizer_states" in checkpoint:
            own = state._saved().to_dict()
            # Only error feedback differs between ranks.
            states = [own]
            if state._settings.error_feedback:
                states = [] if self._is_interrupted() else _gather(own)
            if not states and not self.is_global_zero:
                self.checkpoint_io.save_checkpoint(own, self._own_file(filepath), storage_options)
            checkpoint[_CHECKPOINT_KEY] = states or [own]
        super().save_checkpoint(checkpoint, filepath, storage_options)
        if state is not None and state._hook is not None and self._is_interrupted():
            # Lightning's barrier comes next, while the other ranks may be waiting in backward.
            state._hook.abort("its Lightning trainer was interrupted")

    def load_checkpoint(
        self, checkpoint_path: str | Path, *rest: Any, **named: Any
    ) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, *rest, **named)
        if states := checkpoint.get(_CHECKPOINT_KEY):
            with contextlib.suppress(FileNotFoundError):
                own = self.checkpoint_io.load_checkpoint(self._own_file(checkpoint_path))
                # An older run may have left the file.
                if own["steps"] == states[0]["steps"]:
                    checkpoint[_CHECKPOINT_KEY] = [own]
        return checkpoint

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        if self._hook_state is not None and (states := checkpoint.get(_CHECKPOINT_KEY)):
            self._hook_state.load_state_dict(states[min(self.global_rank, len(states) - 1)])

    def teardown(self) -> None:
        if self._hook_state is not None:
            self._hook_state.close()
        while self._late_averages:
            self._late_averages.pop().remove()
        super().teardown()

    def _is_interrupted(self) -> bool:
        return self.lightning_module is not None and self.lightning_module.trainer.interrupted

    def _own_file(self, checkpoint_path: str | Path) -> str:
        """Where a rank leaves its state if it cannot count on reaching rank 0."""
        return f"{checkpoint_path}.bucketline_{self.global_rank}"


StrategyRegistry.register("bucketline", BucketlineStrategy, "DDP with Bucketline's comm hook")


def _gather(own: dict[str, Any]) -> list[dict[str, Any]]:
    """On rank 0, the state of each rank. Empty if that fails."""
    states = [own]
    try:
        if dist.get_rank() != 0:
            dist.send_object_list([own["residuals"]], dst=0)
            return states
        # One at a time, since with NCCL they pass through the GPU's memory.
        for rank in range(1, dist.get_world_size()):
            received = [None]
            dist.recv_object_list(received, src=rank)
            states.append({**own, "rank": rank, "residuals": received[0]})
    except RuntimeError as error:
        warnings.warn(f"the checkpoint lacks other ranks' rounding errors: {error}", stacklevel=3)
        return []
    return states
