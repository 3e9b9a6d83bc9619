"""The values that options may take, and the checks shared by everything that accepts them."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

from bucketline import _core

OPS = _core.OPS
BITWISE_OPS = ("band", "bor", "bxor")
# Each one's member of torch.distributed.ReduceOp.
TORCH_OP_NAMES = {op: "PRODUCT" if op == "prod" else op.upper() for op in OPS}
ALGORITHMS = _core.ALGORITHMS
HOST_ALGORITHMS = tuple(name for name in ALGORITHMS if name not in ("auto", "nccl"))
HIERARCHICAL = "hierarchical"
FLAT_ALGORITHMS = tuple(name for name in HOST_ALGORITHMS if name != HIERARCHICAL)
FIXED_ORDER_ALGORITHMS = _core.FIXED_ORDER_ALGORITHMS
HALVING_ALGORITHMS = (*_core.HALVING_ALGORITHMS, "nccl")
COMPRESSING_ALGORITHMS = ("auto", *_core.COMPRESSING_ALGORITHMS)
CODECS = tuple(_core.CODECS)
COMPRESSIONS = (None, *CODECS)
TRANSPORTS = ("auto", "shm", "tcp")
GPU_TRANSPORTS = ("auto", "nccl", "peer")
GPU_NETWORKS = ("auto", "nccl", "tcp")
MAX_LANES = 16

# Calls take these options too, so the core checks them.
check_compression, check_timeout = _core.check_compression, _core.check_timeout

_Choice = TypeVar("_Choice", bound=str | None)


def has_levels(ranks: int, hosts: int) -> bool:
    """Whether some ranks share a host and others do not. If not, the hierarchy is `direct`."""
    return 1 < hosts < ranks


def check_choice(name: str, value: object, choices: Sequence[_Choice]) -> _Choice:
    is_text = value is None or isinstance(value, str)
    if is_text and value in choices:
        return choices[choices.index(value)]
    listed = ", ".join(repr(choice) for choice in choices)
    raise (ValueError if is_text else TypeError)(f"{name} must be one of {listed}; got {value!r}")


def check_integer(name: str, value: object, lowest: int, highest: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    number = int(value)
    if number < lowest or (highest is not None and number > highest):
        allowed = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {allowed}; got {number}")
    return number


def check_at_least(name: str, value: float, lowest: float = 0) -> None:
    if not (math.isfinite(value) and value >= lowest):
        raise ValueError(f"{name} must be a finite number, at least {lowest}; got {value!r}")


def check_connection(
    *,
    transport: object,
    gpu_transport: object,
    gpu_network: object,
    lossless: object,
    timeout: object,
    **_: object,
) -> dict[str, Any]:
    """The options that a communicator and the hook share, with the timeout in seconds."""
    is_text = isinstance(lossless, str)
    if not (lossless == "auto" if is_text else isinstance(lossless, bool)):
        raise (ValueError if is_text else TypeError)(
            f"lossless must be 'auto', True or False; got {lossless!r}"
        )
    return {
        "transport": check_choice("transport", transport, TRANSPORTS),
        "gpu_transport": check_choice("gpu_transport", gpu_transport, GPU_TRANSPORTS),
        "gpu_network": check_choice("gpu_network", gpu_network, GPU_NETWORKS),
        "lossless": lossless,
        "timeout": None if timeout is None else check_timeout(timeout),
    }
