"""Fast collectives for PyTorch DDP. The names in `__all__` are the whole public interface."""

import importlib as _importlib
import typing as _typing

from bucketline._errors import CollectiveTimeout, Error, MismatchError, PeerError

if _typing.TYPE_CHECKING:
    from bucketline._comm.communicator import Communicator
    from bucketline._hook import HookState, attach, comm_hook, state_of, wrap
    from bucketline._tracing import record_trace

__version__ = "0.2.0"

__all__ = [
    "CollectiveTimeout",
    "Communicator",
    "Error",
    "HookState",
    "MismatchError",
    "PeerError",
    "attach",
    "comm_hook",
    "record_trace",
    "state_of",
    "wrap",
]


# Whatever needs torch is imported on first use, so that the simulator starts without it.
def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"Communicator": "_comm.communicator", "record_trace": "_tracing"}.get(name, "_hook")
    globals()[name] = getattr(_importlib.import_module(f"bucketline.{module}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
