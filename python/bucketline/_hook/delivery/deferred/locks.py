"""Locks a tensor, so that nothing gets at its values without telling the lock's owner.

A locked object has a class that is no subclass of `torch.Tensor`. Python code finds none of the
usual attributes there. C++ code asks `isinstance` before it unwraps a tensor, and Python answers
that through `__class__`, as for any proxy. Both tell the owner, who gives the real class back.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from bucketline._hook.ddp.compiler import never_compiled

CURE = "call bucketline.state_of(ddp).flush() first"

_METHODS = "size dim numel stride element_size is_floating_point is_complex"
_ATTRIBUTES = "shape ndim dtype device layout nbytes requires_grad grad_fn"
_FLAGS = "is_cpu is_cuda is_meta is_leaf is_sparse is_quantized"
_METADATA_NAMES = f"{_METHODS} {_ATTRIBUTES} {_FLAGS}".split()
# All that a locked tensor answers without telling.
METADATA = {
    each if callable(each) else each.__get__
    for each in map(vars(torch._C.TensorBase).__getitem__, _METADATA_NAMES)
}
_OF_ANY_OBJECT = """__new__ __init__ __del__ __dict__ __weakref__ __getattribute__ __setattr__
    __delattr__ __init_subclass__ __subclasshook__"""
_set_class = vars(object)["__class__"].__set__
_GRAD: Any = vars(torch._C.TensorBase)["grad"]


@never_compiled
def _get_gradient(locked: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return _GRAD.__get__(locked)


@never_compiled
def _set_gradient(locked: Any, gradient: torch.Tensor | None = None) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        _GRAD.__set__(locked, gradient)


_GRADIENT = property(_get_gradient, _set_gradient, _set_gradient)


class Locks:
    """An owner of locks. What it has locked keeps it alive."""

    def __init__(self, *, passes_gradients: bool = True) -> None:
        """If it `passes_gradients`, `.grad` can be read and set without telling."""
        members = {"_owner": self, "__slots__": ()}
        extra = {"grad": _GRADIENT} if passes_gradients else {}
        self._locked_classes = {
            plain: _new_class(plain, _locked_base(plain), members | extra)
            for plain in (torch.nn.Parameter, torch.Tensor, torch.UntypedStorage)
        }
        self._held: list[Any] = []
        self._detached: set[int] = set()
        self._plain_classes = {locked: plain for plain, locked in self._locked_classes.items()}

    def before_use(self, locked: Any) -> None:
        """Must unlock it, or raise."""
        raise NotImplementedError

    def lock(self, *values: Any, holds: bool = True) -> None:
        """Unless it `holds` them, they may be freed, and `unlock_all` leaves them out."""
        self._held += values if holds else ()
        for each in values:
            if locked := self._locked_classes.get(type(each)):
                each.__class__ = locked

    def unlock(self, *values: Any) -> None:
        for each in values:
            if plain := self._plain_classes.get(type(each)):
                if id(each) in self._detached:
                    plain = torch.nn.Parameter if vars(each).pop("_is_param", 0) else torch.Tensor
                _set_class(each, plain)

    def unlock_all(self) -> None:
        self.unlock(*self._held)
        self._held, self._detached = [], set()

    @never_compiled
    def _detach(self, locked: Any) -> Any:
        """The alias has the same lock, since `nn.Parameter(p)` demands that it have p's type."""
        with torch._C.DisableTorchFunction():
            alias = torch._C.TensorBase.detach(locked)
        if (own := type(locked)) in self._plain_classes:
            self._detached.add(id(alias))
            self._held.append(alias)
            alias.__class__ = own
        return alias

    @never_compiled
    def _requires_grad_(self, locked: Any, requires_grad: bool = True) -> Any:
        if id(locked) not in self._detached:
            use(locked)
        with torch._C.DisableTorchFunctionSubclass():
            return torch._C.TensorBase.requires_grad_(locked, requires_grad)


@never_compiled
def use(value: Any) -> Any:
    """Returns it unlocked, whoever the owner is."""
    if isinstance(owner := getattr(type(value), "_owner", None), Locks):
        owner.before_use(value)
    return value


def _new_class(plain: type, base: type, members: dict[str, Any]) -> type:
    # Torch's metaclass refuses in `__init__` what lacks Tensor's methods. These forward them all.
    # Code that checks the type without `isinstance` raises, and shows this name.
    return type.__new__(type(base), f"locked {plain.__name__} ({CURE})", (base,), members)


@functools.cache
def _locked_base(plain: type) -> type:
    def missing(value: Any, name: str) -> Any:
        getattr(plain, name)
        return getattr(use(value), name)

    names = set(dir(plain)) - set(_OF_ANY_OBJECT.split())
    members: dict[str, Any] = {
        name: _forwarding(name)
        for name in names
        if hasattr(type(inspect.getattr_static(plain, name)), "__get__")
    }
    members |= {"__getattr__": missing, "__hash__": plain.__hash__}
    members["__class__"] = property(
        lambda v: _twin(use(v).__class__), lambda v, c: _set_class(use(v), c)
    )
    if plain is torch.UntypedStorage:
        return _new_class(plain, torch._C.StorageBase, members)
    for name in _METADATA_NAMES:
        del members[name]
    members["detach"] = property(lambda v: functools.partial(v._owner._detach, v))
    members["requires_grad_"] = property(lambda v: functools.partial(v._owner._requires_grad_, v))
    members["__torch_function__"] = classmethod(_torch_function)
    return _new_class(plain, torch._C.TensorBase, members)


@functools.cache
def _twin(plain: type) -> type:
    """`isinstance` ignores a `__class__` that is the object's type, as `plain` is by then."""
    return type(plain.__name__, (plain,), {"__new__": lambda _, *a, **k: plain(*a, **k)})


def _forwarding(name: str) -> property:
    return property(lambda v: getattr(use(v), name), lambda v, new: setattr(use(v), name, new))


@never_compiled
def _torch_function(
    _: type,
    function: Callable[..., Any],
    types: Sequence[type],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Sees calls such as `torch.Tensor.sum(p)`, which neither look anything up nor check `p`."""
    if function in METADATA:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))
    for each in tree_leaves((args, kwargs)):
        use(each)
    return function(*args, **(kwargs or {}))
