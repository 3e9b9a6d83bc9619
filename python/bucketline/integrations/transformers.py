"""Bucketline for the Transformers Trainer: `attach(trainer)` before `trainer.train()`."""

from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainerCallback

from bucketline._hook import HookState, without_ddp
from bucketline._hook.ddp.discovery import registered_states, uncompiled
from bucketline._hook.wrapping import bucket_cap_mb, new_state, register

__all__ = ["attach"]


def attach(trainer: Trainer, **options: Any) -> HookState:
    """Gives the trainer the hook, whose state goes into its checkpoints.

    It takes the options of `bucketline.HookState`. On one process, training stays as it is.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"this attach takes a transformers.Trainer; got {type(trainer).__name__}. "
            "For a DDP module use bucketline.attach(ddp)"
        )
    if any(isinstance(each, _Callback) for each in trainer.callback_handler.callbacks):
        raise ValueError("Bucketline is attached to this trainer already")
    callback = _Callback(trainer, options)
    trainer.add_callback(callback)
    if trainer.args.ddp_bucket_cap_mb is None:
        cap = bucket_cap_mb(callback.hook_state, trainer.args.device)
        # A hyperparameter search makes a new accelerator from the arguments, for each trial.
        vars(trainer.args).update(ddp_bucket_cap_mb=cap)
        # Before Transformers 5.3 there is no handler until train() makes it from the arguments.
        if trainer.accelerator.ddp_handler is not None:
            trainer.accelerator.ddp_handler.bucket_cap_mb = cap
    return callback.hook_state


class _Callback(TrainerCallback):
    def __init__(self, trainer: Trainer, options: dict[str, Any]) -> None:
        self.hook_state = new_state(options)
        self._trainer = trainer
        self._has_own_scaler = "grad_scaler" in options
        self._resumed: dict[str, Any] | None = None
        # Callbacks are not told a checkpoint's folder, so the state follows the optimizer's.
        self._save_optimizer = trainer._save_optimizer_and_scheduler
        self._load_optimizer = trainer._load_optimizer_and_scheduler
        self._save_checkpoint = trainer._save_checkpoint
        vars(trainer).update(
            _save_checkpoint=self._confirm_and_save_checkpoint,
            _save_optimizer_and_scheduler=self._save,
            _load_optimizer_and_scheduler=self._load,
        )

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        ddp = uncompiled(self._trainer.model_wrapped)
        if not isinstance(ddp, DistributedDataParallel):
            if not without_ddp.is_only_process():
                raise TypeError(
                    f"Bucketline needs DDP, but the trainer runs a {type(ddp).__name__} in a job "
                    "of several processes; on CPUs pass use_cpu=True, and leave out FSDP and "
                    "DeepSpeed"
                )
            self.hook_state._stay_idle()
            return
        if self.hook_state not in registered_states(ddp):
            self._attach_to(ddp)
        resumed, self._resumed = self._resumed, None
        if resumed is not None:
            self.hook_state.load_state_dict(resumed)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.hook_state.flush()

    def _attach_to(self, ddp: DistributedDataParallel) -> None:
        """Each `train()` may bring another DDP module and another scaler."""
        scaler = {} if self._has_own_scaler else {"grad_scaler": self._trainer.accelerator.scaler}
        self.hook_state._start_over(**scaler)
        register(ddp, self.hook_state)

    def _confirm_and_save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        """A GPU's failure is raised before there is a folder that a restart would resume from."""
        self.hook_state._confirm_weights()
        self._save_checkpoint(*arguments, **options)

    def _save(self, output_dir: str) -> None:
        self._save_optimizer(output_dir)
        if self.hook_state._hook is None:
            return
        state = self.hook_state.state_dict()
        # Only error feedback differs between ranks.
        if state["residuals"] or self._trainer.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            torch.save(state, self._own_file(output_dir))

    def _load(self, checkpoint: str | None) -> None:
        self._load_optimizer(checkpoint)
        if checkpoint is not None:
            files = [self._own_file(checkpoint), *sorted(Path(checkpoint).glob("bucketline_*.pt"))]
            file = next(filter(Path.exists, files), None)
            self._resumed = None if file is None else torch.load(file, weights_only=True)

    def _own_file(self, folder: str) -> Path:
        return Path(folder, f"bucketline_{self._trainer.args.process_index}.pt")
