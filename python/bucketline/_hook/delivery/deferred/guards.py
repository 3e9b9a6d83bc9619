"""Makes a parameter tell its keeper before anybody reads its values or its gradient.

The parameter's class is swapped for a while, which shows every torch function that gets it. So is
its module's table of parameters, which shows `self.weight` and `parameters()` before a parameter
goes to TorchScript, an autograd Function or a C++ extension.
"""

import enum
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, Protocol

import torch
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

from bucketline._hook.ddp.compiler import never_compiled


class Reader(enum.Enum):
    """Who asks for `.grad`. What user code does with a tensor cannot all be seen."""

    KNOWN = enum.auto()  # the clipping of torch and Accelerate, loss scaling and zero_grad
    OPTIMIZER = enum.auto()
    OTHER = enum.auto()


class Keeper(Protocol):
    def before_use(self, cause: str) -> None: ...
    def gradient_for(self, reader: Reader) -> torch.Tensor | None: ...
    def forget_gradient(self) -> None: ...


_KEEPERS: dict[int, Keeper] = {}
_GRAD: Any = vars(torch._C.TensorBase)["grad"]
_KNOWN_MODULES = ("torch.nn.utils.clip_grad", "torch.amp.grad_scaler", "accelerate.accelerator")
_ZEROING_MODULES = ("torch.optim.optimizer", "torch.nn.modules.module")
_OF_MODULES = vars(torch.nn.modules.module)

_ATTRIBUTES = "shape ndim dtype device layout nbytes requires_grad grad_fn"
_FLAGS = "is_cpu is_cuda is_meta is_leaf is_sparse is_quantized"
_METHODS = "size dim numel stride element_size is_floating_point is_complex is_contiguous __len__"
_BLIND_TO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in f"{_ATTRIBUTES} {_FLAGS}".split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
}


def can_guard(parameter: torch.Tensor) -> bool:
    return type(parameter) is Parameter


def guard(parameter: torch.Tensor, keeper: Keeper, *, values: bool) -> None:
    """Guards its gradient, and if asked its `values` too."""
    _KEEPERS[id(parameter)] = keeper
    parameter.__class__ = _AwaitedParameter if values else _ParameterWithAwaitedGradient


def unguard(parameter: torch.Tensor) -> None:
    if id(parameter) in _KEEPERS:
        parameter.__class__ = Parameter
        del _KEEPERS[id(parameter)]


def real_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """What `.grad` holds, whether or not the values have arrived."""
    with torch._C.DisableTorchFunctionSubclass():
        gradient: torch.Tensor | None = _GRAD.__get__(parameter)
    return gradient


def set_real_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        _GRAD.__set__(parameter, gradient)


class Tables:
    """The tables of parameters of a model's modules."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        # TorchScript's modules have none that Python could replace.
        own = (each for each in modules if type(each._parameters) is dict and each._parameters)
        self._modules = list(map(weakref.ref, own))
        self._are_guarded = False

    def guard(self) -> None:
        if not self._are_guarded:
            self._are_guarded = True
            for attributes in self._attributes():
                table = _Table(attributes["_parameters"])
                table.original, attributes["_parameters"] = attributes["_parameters"], table

    def unguard(self) -> None:
        if self._are_guarded:
            self._are_guarded = False
            for attributes in self._attributes():
                if isinstance(table := attributes["_parameters"], _Table):
                    table.original.clear()
                    table.original.update(table)
                    attributes["_parameters"] = table.original

    def _attributes(self) -> list[dict[str, Any]]:
        return [vars(module) for each in self._modules if (module := each()) is not None]


class _Table(dict[str, Any]):
    """Whoever gets a parameter from it may use it, except for `zero_grad`."""

    __slots__ = ("original",)
    original: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        parameter = dict.__getitem__(self, name)
        if type(parameter) is _AwaitedParameter:
            _use(parameter)
        return parameter

    def items(self) -> Any:
        frame = sys._getframe(1)
        while frame.f_globals is _OF_MODULES and frame.f_back is not None:
            if frame.f_code.co_name == "zero_grad":
                return dict.items(self)
            frame = frame.f_back
        for parameter in self.values():
            if type(parameter) is _AwaitedParameter:
                _use(parameter, "going through parameters()")
        return dict.items(self)

    def __setitem__(self, name: str, parameter: Any) -> None:
        dict.__setitem__(self, name, parameter)
        self.original[name] = parameter

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


@never_compiled
def _use(parameter: torch.Tensor, cause: str = "using a parameter") -> None:
    if keeper := _KEEPERS.get(id(parameter)):
        keeper.before_use(cause)


def _reader(frame: FrameType) -> Reader:
    module = frame.f_globals.get("__name__", "")
    if module in _KNOWN_MODULES or (
        module in _ZEROING_MODULES and frame.f_code.co_name == "zero_grad"
    ):
        return Reader.KNOWN
    return Reader.OPTIMIZER if module.startswith("torch.optim.") else Reader.OTHER


def _get_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    keeper = _KEEPERS.get(id(parameter))
    return keeper.gradient_for(_reader(sys._getframe(1))) if keeper else real_gradient(parameter)


def _set_gradient(parameter: torch.Tensor, gradient: torch.Tensor | None = None) -> None:
    set_real_gradient(parameter, gradient)
    if keeper := _KEEPERS.get(id(parameter)):
        keeper.forget_gradient()


def _as_plain_parameter(name: str) -> Callable[..., Any]:
    """For the methods that would pass the class on to a copy, or show its name."""

    def method(parameter: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        _use(parameter)
        guarded, parameter.__class__ = type(parameter), Parameter
        try:
            return getattr(parameter, name)(*arguments, **options)
        finally:
            parameter.__class__ = guarded

    return method


class _ParameterWithAwaitedGradient(Parameter):
    grad = _grad = property(_get_gradient, _set_gradient, _set_gradient)
    __deepcopy__ = _as_plain_parameter("__deepcopy__")
    __reduce_ex__ = _as_plain_parameter("__reduce_ex__")
    __repr__ = _as_plain_parameter("__repr__")  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        return Parameter(*arguments, **options)


class _AwaitedParameter(_ParameterWithAwaitedGradient):
    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if function not in _BLIND_TO_VALUES:
            for argument in tree_leaves((args, kwargs)):
                if type(argument) is cls:
                    _use(argument)
            # Other subclasses among the arguments have yet to be asked.
            if len(types) > 1 and not any(
                type(each) is cls for each in tree_leaves((args, kwargs))
            ):
                return function(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))
