"""The hook's options, checked."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from bucketline import _core, _options, _planning

_USUAL_LANES = 2


@dataclass(frozen=True)
class Settings:
    plan: str | _planning.Profile
    algorithm: str
    compression: str | None
    error_feedback: bool
    staleness: int
    warmup_steps: int
    grad_scaler: GradScaler | None
    deterministic: bool | None  # None follows torch
    lanes: int | None  # None unless the user has asked for a number
    transport: str
    timeout: float | None  # None follows the process group
    gpu_transport: str = "auto"
    gpu_network: str = "auto"
    overlap_forward: bool = False
    lossless: bool | str = "auto"
    correct_staleness: bool = False  # as in states that were pickled before the option

    @staticmethod
    def checked(**given: object) -> "Settings":
        algorithm = _options.check_choice("algorithm", given["algorithm"], _options.ALGORITHMS)
        compression = _options.check_compression(given["compression"], algorithm)
        error_feedback = _check_flag("error_feedback", given["error_feedback"])
        if error_feedback is None:
            error_feedback = _has_scales(compression)
        if error_feedback and compression is None:
            raise ValueError("error_feedback=True needs compression: an exact sum leaves no error")
        is_corrected = _check_flag("correct_staleness", given["correct_staleness"])
        scaler = given["grad_scaler"]
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise TypeError(f"grad_scaler must be a torch.amp.GradScaler or None; got {scaler!r}")
        settings = Settings(
            overlap_forward=bool(_check_flag("overlap_forward", given["overlap_forward"])),
            plan=_check_plan(given["plan"]),
            algorithm=algorithm,
            compression=compression,
            error_feedback=error_feedback,
            staleness=_options.check_integer("staleness", given["staleness"], 0, 1),
            correct_staleness=is_corrected is not False,
            warmup_steps=_options.check_integer("warmup_steps", given["warmup_steps"], 0),
            grad_scaler=scaler,
            deterministic=_check_flag("deterministic", given["deterministic"]),
            lanes=_check_lanes(given["lanes"]),
            **_options.check_connection(**given),
        )
        settings._check_deterministic()
        settings._check_overlap()
        return settings

    def to_dict(self) -> dict[str, Any]:
        """A saved plan becomes its profile's text."""
        options = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        if not isinstance(self.plan, str):
            options["plan"] = _planning.format_profile(self.plan)
        return options

    @staticmethod
    def from_dict(options: Mapping[str, Any]) -> "Settings":
        plan = options["plan"]
        if plan not in _planning.PLAN_NAMES:
            plan = _planning.parse_profile(plan, "the pickled profile")
        return Settings(**{**options, "plan": plan})

    @cached_property
    def is_deterministic(self) -> bool:
        """First asked in the first backward pass, so torch's switch may be set after `wrap`."""
        return self._check_deterministic()

    def _check_deterministic(self) -> bool:
        deterministic = self.deterministic
        if deterministic is None:
            deterministic = torch.are_deterministic_algorithms_enabled()
        if deterministic and self.algorithm not in ("auto", *_options.FIXED_ORDER_ALGORITHMS):
            raise ValueError(
                f"algorithm={self.algorithm!r} adds in an order that depends on the plan, so it "
                f"needs deterministic=False; {', '.join(_options.FIXED_ORDER_ALGORITHMS)} and auto "
                "do not"
            )
        return deterministic

    def _check_overlap(self) -> None:
        if self.overlap_forward and self.staleness:
            raise ValueError(
                "overlap_forward=True cannot be combined with staleness=1, which already sends "
                "during the next step; leave out staleness to train with exact gradients"
            )
        if self.overlap_forward and self.algorithm not in ("auto", *_options.HALVING_ALGORITHMS):
            raise ValueError(
                f"overlap_forward=True needs an algorithm that runs in two halves: auto, "
                f"{', '.join(_options.HALVING_ALGORITHMS)}; got {self.algorithm!r}"
            )

    def only_algorithm(self, hosts: Sequence[int]) -> str | None:
        """The algorithm that every group has to use, if the planner has no choice."""
        if self.algorithm != "auto":
            return self.algorithm
        # The algorithms that compress also add in a fixed order.
        if self.is_deterministic or self.compression:
            return _core.compressing_algorithm("auto", len(hosts), len(set(hosts)))
        return None

    @property
    def forgoes_other_algorithms(self) -> bool:
        """Whether `algorithm` is all that keeps the planner from choosing among them."""
        return self.algorithm != "auto" and not (self.is_deterministic or self.compression)

    @property
    def sends_parameters_apart(self) -> bool:
        """With a scale for each cell, a large neighbour would otherwise set a parameter's.

        Rounding errors are kept by parameter too.
        """
        if self.compression is None:
            return False
        return _has_scales(self.compression) or self.is_deterministic or self.error_feedback

    @property
    def option_that_needs_the_model(self) -> str | None:
        """The others can do with the buckets alone."""
        is_on = {
            "staleness": self.staleness,
            "error feedback": self.error_feedback,
            "overlap_forward": self.overlap_forward,
            "a saved plan": not isinstance(self.plan, str),
        }
        return next((name for name, value in is_on.items() if value), None)

    @property
    def most_lanes(self) -> int:
        return self.lanes or _USUAL_LANES

    @property
    def asks_for_lanes(self) -> bool:
        """Only then does a GPU get several: each takes memory, and binds NCCL's launch order."""
        if self.lanes is not None:
            return self.lanes > 1
        return self.plan == "asc-wfbp" if isinstance(self.plan, str) else self.plan.plan.lanes > 1

    @property
    def scales_loss(self) -> bool:
        return self.grad_scaler is not None and self.grad_scaler.is_enabled()

    def loss_scale(self) -> float:
        """On a GPU, asking the scaler waits for the device."""
        return 1.0 if self.grad_scaler is None else self.grad_scaler.get_scale()

    def to_agree_on(self) -> dict[str, object]:
        """What must be equal on all ranks, besides the communicator's own options."""
        return {
            "plan": self.plan if isinstance(self.plan, str) else _fingerprint(self.plan),
            "algorithm": self.algorithm,
            "compression": self.compression,
            "error_feedback": self.error_feedback,
            "overlap_forward": self.overlap_forward,
            "staleness": self.staleness,
            "correct_staleness": self.correct_staleness,
            "warmup_steps": self.warmup_steps,
            "grad_scaler": self.scales_loss,
            "deterministic": self._check_deterministic(),
            "lanes": self.most_lanes,
        }


def _has_scales(compression: str | None) -> bool:
    return compression is not None and _core.CODECS[compression].scale_bytes > 0


def _check_flag(name: str, value: object) -> bool | None:
    if value is not None and not isinstance(value, bool):
        raise TypeError(f"{name} must be True, False or None; got {value!r}")
    return value


def _check_lanes(lanes: object) -> int | None:
    return None if lanes is None else _options.check_integer("lanes", lanes, 1, _options.MAX_LANES)


def _check_plan(plan: object) -> str | _planning.Profile:
    if isinstance(plan, str) and plan in _planning.PLAN_NAMES:
        return plan
    expected = f"one of {', '.join(map(repr, _planning.PLAN_NAMES))} or the path of a saved profile"
    if not isinstance(plan, str | os.PathLike):
        raise TypeError(f"plan must be {expected}; got {plan!r}")
    if not Path(plan).is_file():
        raise ValueError(f"plan must be {expected}; got {os.fspath(plan)!r}, which is no file")
    return _planning.load_profile(plan)


def _fingerprint(profile: _planning.Profile) -> str:
    digest = hashlib.sha256(repr(profile.plan).encode()).hexdigest()[:8]
    return f"saved {profile.plan.name} plan {digest} for {profile.workload.model}"
