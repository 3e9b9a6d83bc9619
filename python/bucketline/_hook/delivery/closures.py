"""The closure of `Optimizer.step`, among the arguments that a step pre-hook gets and returns."""

from collections.abc import Callable
from typing import Any


def closure_of(args: Any, kwargs: dict[str, Any]) -> Any:
    """The first of the `args` is the optimizer."""
    return args[1] if len(args) > 1 else kwargs.get("closure")


def with_closure(args: Any, kwargs: dict[str, Any], closure: Callable[[], Any]) -> tuple[Any, Any]:
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure}
