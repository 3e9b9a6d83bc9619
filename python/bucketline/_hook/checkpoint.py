"""The hook's state as plain, versioned data."""

import dataclasses
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import torch
import torch.distributed as dist

from bucketline._hook.ddp.module import DdpModule

_FORMAT = "bucketline-hook-state"
# Version 2 added the key below, and version 3 the offsets. A state with neither keeps version 1.
_VERSIONS = (1, 2, 3)
# torch.distributed.checkpoint loads only the keys that a fresh state has, and takes equal keys on
# several ranks for copies. But it stores a tuple whole. So the tensors stand here a second time,
# in tuples under fixed keys. torch.save stores each only once.
_WHOLE = "whole"

_ByName = dict[str, torch.Tensor]
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Scale = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


@dataclass(frozen=True)
class Checkpoint:
    """Tensors are shaped like their parameters, so no bucket's layout matters."""

    steps: _Count = 0
    rank: _Count = 0
    world_size: _Count = 1
    pending: _ByName = field(default_factory=dict)  # the same on every rank
    pending_scale: _Scale = 1.0
    absent: list[str] = field(default_factory=list)
    offsets: _ByName = field(default_factory=dict)  # of correct_staleness; the same on every rank
    residuals: _ByName = field(default_factory=dict)  # this rank's own
    residual_scale: _Scale = 1.0

    def to_dict(self, *, may_hold_tensors: bool = False) -> dict[str, Any]:
        plain = {"format": _FORMAT, "version": 3, **vars(self)}
        if not may_hold_tensors and not self.offsets:
            del plain["offsets"]
            return plain | {"version": 1}
        if not may_hold_tensors:
            return plain
        own = f"rank_{dist.get_rank() if dist.is_initialized() else 0}"
        shared = (self.pending, self.absent, self.offsets)
        return {**plain, _WHOLE: {"shared": shared, own: (self.residuals, self.rank)}}

    @staticmethod
    def from_dict(given: object) -> "Checkpoint":
        if not isinstance(given, Mapping):
            raise TypeError(f"expected the dict from HookState.state_dict(); got {type(given)}")
        if given.get("format") != _FORMAT:
            raise ValueError("this dict is not from HookState.state_dict()")
        if given.get("version") not in _VERSIONS:
            raise ValueError(
                f"the hook's state has version {given.get('version')!r}, and this Bucketline reads "
                f"up to version {_VERSIONS[-1]}; upgrade it"
            )
        # torch.distributed.checkpoint loads the saved version into a dict that has our own keys.
        lacks_keys = given["version"] > 1 and not given.keys() & {_WHOLE, "offsets"}
        if lacks_keys or (given["version"] == 1 and _WHOLE in given):
            warnings.warn(
                "torch.distributed.checkpoint has not loaded a pending gradient or rounding "
                "errors: they were saved with other options, or by an older Bucketline",
                stacklevel=3,
            )
        # A missing key must not pass for its default, but older versions have no offsets.
        fields = {**dict.fromkeys(vars(Checkpoint())), "offsets": {}, **given}
        try:
            return msgspec.convert(fields | _loaded_whole(given), Checkpoint).copied()
        except msgspec.ValidationError as error:
            raise ValueError(f"the hook's state is damaged: {error}") from None

    def copied(self) -> "Checkpoint":
        """With copies of its tensors, on the CPU."""
        return self._converted(lambda tensor: tensor.detach().to("cpu", copy=True))

    def fitted_to(self, module: DdpModule) -> "Checkpoint":
        """With its tensors on the module's device."""
        self.check_fits(module)
        return self._converted(lambda tensor: tensor.to(module.device))

    def check_fits(self, module: DdpModule) -> None:
        for name, value in (*self.pending.items(), *self.offsets.items(), *self.residuals.items()):
            if name not in module.parameters:
                raise ValueError(
                    f"the hook's state is of another model: {module.name} has no {name}"
                )
            if value.shape != module.parameters[name].shape:
                raise ValueError(
                    f"the hook's state is of another model: its {name} has the shape "
                    f"{tuple(value.shape)}, not {tuple(module.parameters[name].shape)}"
                )
        # Residuals may lack those of an unfinished step.
        for name in module.layout_of(module.dense).names if self.pending else ():
            if name not in self.pending:
                raise ValueError(f"the hook's state is of another model: it lacks {name}")

    def _converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Checkpoint":
        return dataclasses.replace(
            self,
            pending={name: convert(each) for name, each in self.pending.items()},
            offsets={name: convert(each) for name, each in self.offsets.items()},
            residuals={name: convert(each) for name, each in self.residuals.items()},
        )


def _loaded_whole(given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields in the tuples, if they were loaded apart from the rest, which is then stale."""
    if _WHOLE not in given:
        return {}
    try:
        others = dict(given[_WHOLE])
        pending, absent, *later = others.pop("shared")
        ((residuals, rank),) = others.values()
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"the hook's state is damaged: it has no valid {_WHOLE!r}") from None
    if absent is given.get("absent"):
        return {}
    offsets = later[0] if later else {}
    return {"pending": pending, "offsets": offsets, "residuals": residuals, "rank": rank}
