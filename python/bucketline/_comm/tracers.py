"""Notices torch's tracers and transforms, which see only what passes through its dispatcher."""

import torch
from torch.fx.experimental import proxy_tensor

_PROXY = torch._C._TorchDispatchModeKey.PROXY
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch

# Asking for all modes would add a quarter to a small call. So the core calls `refuse_recording`
# only while this variable is not None, or while TorchScript traces.
MAKE_FX_VARIABLE = (vars(proxy_tensor), "_CURRENT_MAKE_FX_TRACER")
is_jit_tracing = torch._C._is_tracing


def is_recording() -> bool:
    """Whether make_fx, torch.export or torch.jit.trace is recording a graph on this thread."""
    return (
        torch._C._get_dispatch_mode(_PROXY) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
    )


def is_intercepting() -> bool:
    """Whether any tracer, transform or dispatch mode expects to see this thread's operators."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
    )


def refuse_recording() -> None:
    if is_recording():
        raise RuntimeError(
            "a tracer is recording a graph, and would leave this call out of it. Make the call "
            "outside the traced function, or use torch.distributed's functional collectives"
        )
