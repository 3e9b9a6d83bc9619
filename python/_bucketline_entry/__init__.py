"""Tells torch.distributed the name "bucketline". Every `import torch` runs this.

An exception here would break that import. So it stands outside the package, which a user's own
bucketline.py can shadow, and loads nothing until a group is made. Only under `bucketline run` does
it load more.
"""

import os
import sys
import warnings
from typing import Any

_NAME = "bucketline"
RUN_VARIABLE = "_BUCKETLINE_RUN"


def register() -> None:
    if RUN_VARIABLE in os.environ:
        from bucketline._run import wrap_constructor

        wrap_constructor()
    try:
        dist = sys.modules["torch.distributed"]
        if not dist.is_available() or _NAME in dist.Backend.backend_list:
            return
        if sys.modules["torch"].__version__ >= "2.14":
            _add_plugin(dist.Backend)
        else:
            dist.Backend.backend_list.append(_NAME)
            dist.Backend.backend_capability[_NAME] = ["cpu", "cuda"]
            setattr(dist.Backend, _NAME.upper(), _NameBefore214(_NAME))
    except Exception as error:
        warnings.warn(f"this torch cannot use the {_NAME} backend: {error!r}", stacklevel=1)


class _NameBefore214(str):
    """`Backend.BUCKETLINE`, which is also what `get_backend` returns."""

    def __get__(self, instance: object, backends: Any) -> str:
        """Registers on first use, since torch mislabels "cpu:gloo" groups once it has a plugin."""
        if _NAME not in backends.backend_type_map:
            backends.backend_type_map[_NAME] = None  # registering reads this attribute again
            _add_plugin(backends)
        return self

    def __ne__(self, other: object) -> bool:
        """Passes for Gloo under `!=` alone, or torch's `monitored_barrier` would refuse the group.

        That function offers a backend no other way in before 2.14. `==` and `in` tell the truth.
        """
        return other not in (_NAME, "gloo")

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (_NAME,)


def _add_plugin(backends: Any) -> None:
    backends.register_backend(_NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])


def _create_group(description: object, options: object) -> object:
    from bucketline._backend import create_group

    return create_group(description, options)
