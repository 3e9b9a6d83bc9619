"""Tells torch.distributed the name "bucketline". Every `import torch` runs this.

An exception here would break that import. So it stands outside the package, which a user's own
bucketline.py can shadow, and loads nothing until a group is made.
"""

import sys
import warnings

NAME = "bucketline"


class _Plugins(dict[str, object]):
    """Once `keys()` lists any plugin, torch 2.13 and older mislabel a "cpu:gloo" group."""

    def keys(self) -> list[str]:  # type: ignore[override]
        return [name for name in self if name != NAME.upper()]


def register() -> None:
    try:
        dist = sys.modules["torch.distributed"]
        if dist.is_available() and NAME not in dist.Backend.backend_list:
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
            dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu"])
    except Exception as error:
        warnings.warn(f"this torch cannot use the {NAME} backend: {error!r}", stacklevel=1)


def _create_group(description: object, options: object) -> object:
    from bucketline._backend import create_group

    return create_group(description, options)
