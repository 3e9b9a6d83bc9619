"""Checks what the GPU's path needs, and opens it. Jobs on CPUs never import `_cuda`."""

import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch  # Before NCCL is looked for, so that torch's own copy is the one found.

from bucketline._comm import launch_order
from bucketline._errors import Error

_LOG = logging.getLogger("bucketline")

_OLDEST_TRUSTED_NCCL = (2, 28)
_FIRST_NCCL_WITH_LAUNCH_ORDER = (2, 26)
# Enough for a lane and its NCCL communicator.
_ROOM_FOR_A_LANE = 2 << 30


def describe() -> dict[str, object]:
    """What `bucketline info` says of the GPU path."""
    if not is_built():
        unknown = ("cuda_version", "driver_cuda_version", "driver_problem", "nccl_version")
        return {"cuda_built": False, "cuda_architectures": [], **dict.fromkeys(unknown)}
    from bucketline import _cuda

    names = _cuda.ARCHITECTURES.split()
    return {
        "cuda_built": True,
        "cuda_architectures": [f"sm_{name}" if name[0].isdigit() else name for name in names],
        "cuda_version": _dotted(_cuda.CUDA_VERSION),
        "driver_cuda_version": _dotted(_cuda.driver_version()),
        "driver_problem": _driver_problem(_cuda.driver_version(), _cuda.CUDA_VERSION),
        "nccl_version": _dotted(_nccl_version()),
    }


def is_built() -> bool:
    return importlib.util.find_spec("bucketline._cuda") is not None


def _dotted(version: tuple[int, ...]) -> str | None:
    return ".".join(map(str, version)) if any(version) else None


def _driver_problem(driver: tuple[int, int], built: tuple[int, int]) -> str | None:
    """A driver also runs the later minor versions of its CUDA."""
    if not 0 < driver[0] < built[0]:
        return None
    return (
        f"the driver is too old: it runs CUDA {_dotted(driver)}, and Bucketline was built with "
        f"{_dotted(built)}. Update the driver, or build again with nvcc {driver[0]}"
    )


def _packaged_nccl() -> str:
    """The library that an nvidia-nccl package has installed, or an empty string."""
    paths = (Path(folder, "nvidia", "nccl", "lib", "libnccl.so.2") for folder in sys.path)
    return next((str(path) for path in paths if path.is_file()), "")


def _nccl_version() -> tuple[int, ...]:
    """Empty if there is none that Bucketline can use."""
    from bucketline import _cuda

    try:
        return _cuda.nccl_version(_packaged_nccl())
    except Error:
        return ()


@dataclass
class Gpu:
    """A communicator's GPU, from its first CUDA tensor on."""

    rank: int
    hosts: tuple[int, ...]
    lanes: int
    transport: str
    network: str
    timeout: float
    exchange: Callable[[str], list[str]]
    check_use: Callable[[], None] = lambda: None  # may refuse the first CUDA tensor
    is_open: bool = False
    orders_launches: bool = False  # whether several lanes are safe together
    # All ranks agree on these three once a lane has connected, which a lone rank's never does.
    path: str = "nccl"  # between the GPUs of a host; or "device slots" or "host slots"
    nccl_serves: bool = True
    fallback_cause: str = ""  # why better paths were last given up

    # `make gpu-check` turns it off, to run host slots on GPUs that could do without.
    tries_device_slots: ClassVar[bool] = True

    @property
    def is_over_tcp(self) -> bool:
        """Whether our own channels connect the hosts. "auto" is NCCL until they have met a GPU."""
        return self.network == "tcp" and len(set(self.hosts)) > 1

    def open(self, device: int, host: object) -> object:
        """Returns what the dispatcher hands its CUDA calls to."""
        self.check_use()
        if not is_built():
            raise Error(
                "this Bucketline was built without CUDA. Put nvcc 12 or later on PATH, and in the "
                "source folder run: pip install --force-reinstall --no-deps . "
                "-C cmake.define.BUCKETLINE_CUDA=ON"
            )
        from bucketline import _cuda

        if problem := _driver_problem(_cuda.driver_version(), _cuda.CUDA_VERSION):
            raise Error(problem)
        nccl = _nccl_version()
        if nccl and not self.is_over_tcp and nccl < _OLDEST_TRUSTED_NCCL:
            warnings.warn(
                f"NCCL {_dotted(nccl)} can hang when a job fails; Bucketline is made for "
                f"{_dotted(_OLDEST_TRUSTED_NCCL)} or later, which torch's own builds bring",
                stacklevel=2,
            )
        self.orders_launches = launch_order.is_binding() and nccl >= _FIRST_NCCL_WITH_LAUNCH_ORDER
        # Torch gives its cache back only when its own allocations fail.
        if torch.cuda.mem_get_info(device)[0] < _ROOM_FOR_A_LANE:
            torch.cuda.empty_cache()
        self.is_open = True
        return _cuda.open_path(
            host=host,
            rank=self.rank,
            hosts=self.hosts,
            lanes=self.lanes,
            timeout=self.timeout,
            device=device,
            transport=self.transport,
            over_tcp=self.is_over_tcp,
            tries_device_slots=self.tries_device_slots,
            nccl_path=_packaged_nccl(),
            nccl_host=os.environ.get("NCCL_HOSTID", ""),
            orders_launches=self.orders_launches,
            exchange=self.exchange,
            listener=self._note_path,
            warn=_LOG.warning,
        )

    def _note_path(self, path: str, nccl_serves: bool, fallback_cause: str) -> None:
        self.path, self.nccl_serves = path, nccl_serves and not self.is_over_tcp
        self.orders_launches |= not nccl_serves
        if fallback_cause:
            self.fallback_cause = fallback_cause
            _LOG.warning("the GPUs fall back to %s. %s", path, fallback_cause)
