"""What `bucketline run` does in the script's process, and in every process that the script starts.

Those inherit the options through the environment, and wrap DDP's constructor as they import torch.
"""

import functools
import inspect
import json
import os
import sys
import tempfile
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from _bucketline_entry import RUN_VARIABLE


def enable(options: dict[str, Any]) -> None:
    # Whichever process hooks a module removes this file.
    with tempfile.NamedTemporaryFile(prefix="bucketline-unhooked-", delete=False) as marker:
        os.environ[RUN_VARIABLE] = json.dumps([options, marker.name])
    # Unlike atexit, this is not inherited by a fork, and runs after child processes have ended.
    Finalize(None, _say_if_unhooked, [Path(marker.name)], exitpriority=-1)
    if "torch" in sys.modules:
        wrap_constructor()


@functools.cache
def wrap_constructor() -> None:
    from torch.nn.parallel import DistributedDataParallel

    construct = DistributedDataParallel.__init__
    options, marker = json.loads(os.environ[RUN_VARIABLE])

    @functools.wraps(construct)
    def construct_and_hook(ddp: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> None:
        from bucketline._run.hooking import hook

        construct(ddp, *args, **kwargs)
        given = inspect.signature(construct).bind(ddp, *args, **kwargs).arguments
        hook(ddp, options, Path(marker), is_collective=given.get("init_sync", True))

    DistributedDataParallel.__init__ = construct_and_hook  # type: ignore[method-assign,assignment]


def say(text: str) -> None:
    """On stderr, which leaves stdout to the script, and which its logging cannot silence."""
    print(f"bucketline run: {text}", file=sys.stderr)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _say_if_unhooked(marker: Path) -> None:
    if marker.exists() and is_first_process():
        say("no DistributedDataParallel module was hooked, so this command changed nothing")
    marker.unlink(missing_ok=True)
