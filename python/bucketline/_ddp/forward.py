"""Tells a driver about its DDP module's forward passes."""

import weakref

import torch
from torch.nn.parallel import DistributedDataParallel

from bucketline._ddp.compiler import never_compiled
from bucketline._ddp.driver import Driver


class ForwardWatch:
    """Module hooks that are copied and pickled along with the module. In a copy they do nothing."""

    def __init__(self) -> None:
        self._driver: weakref.ref[Driver] | None = None

    def start(self, ddp: DistributedDataParallel, driver: Driver) -> None:
        self._driver = weakref.ref(driver)
        self._handles = [
            ddp.register_forward_pre_hook(self.before),
            ddp.register_forward_hook(self.after),
        ]

    def stop(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __reduce__(self) -> tuple[type["ForwardWatch"], tuple[()]]:
        return ForwardWatch, ()

    @never_compiled
    def before(self, *_: object) -> None:
        if driver := self._driver_if_training():
            driver.recorder.begin_forward()

    @never_compiled
    def after(self, *_: object) -> None:
        if driver := self._driver_if_training():
            driver.forget_dead_pass()
            driver.recorder.end_forward()

    def _driver_if_training(self) -> Driver | None:
        return self._driver() if self._driver is not None and torch.is_grad_enabled() else None
