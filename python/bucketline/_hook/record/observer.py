"""Tells the recorder of the moments in a step that DDP shows to no comm hook."""

import functools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.autograd.graph import get_gradient_edge
from torch.optim import optimizer as optimizers
from torch.utils.hooks import RemovableHandle

from bucketline._hook.ddp.autograd import at_end_of_backward
from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.ddp.layout import Layout
from bucketline._hook.record.recorder import Recorder
from bucketline._planning import FINER_CAPS_MB

_RECORDERS: weakref.WeakSet[Recorder] = weakref.WeakSet()
_STEP_HOOKS: list[RemovableHandle] = []


def _note_optimizer_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Serves all recorders, since a finalizer that removes a hook can break torch's loop."""
    # A compiled optimizer goes unrecorded, so that its graph does not break.
    if not torch.compiler.is_compiling():
        for recorder in _RECORDERS:
            recorder.end_update(type(optimizer))


class StepObserver:
    """Each watched gradient costs a call to Python, so it watches only those that it must."""

    def __init__(self, recorder: Recorder, parameters: Sequence[torch.Tensor]) -> None:
        self._recorder = recorder
        self._accumulators = {id(each): get_gradient_edge(each).node for each in parameters}
        self._watched: tuple[Layout, bool, bool] = ((), False, False)
        self._handles: list[RemovableHandle] = []
        self._take_off = weakref.finalize(self, _remove, self._handles)
        _RECORDERS.add(recorder)
        if not _STEP_HOOKS:
            _STEP_HOOKS.append(optimizers.register_optimizer_step_post_hook(_note_optimizer_step))

    def follow(self, layout: Layout, *, is_profiling: bool) -> None:
        """Chooses the gradients to watch in the coming pass."""
        wanted = (layout, is_profiling, self._recorder.has_unusual_passes)
        if wanted == self._watched:
            return
        self._watched, recorder = wanted, self._recorder
        recorder.is_profiling = is_profiling
        _remove(self._handles)
        if layout and recorder.has_unusual_passes:
            # One of these two is the first gradient, before or after DDP rebuilds its buckets.
            for key in {layout[0].key[0], layout[0].key[-1]}:
                self._before_gradient(key, functools.partial(_note_backward, recorder))
        # The times inside a large bucket tell what smaller buckets would gain.
        for bucket in layout if is_profiling else ():
            if bucket.describe().is_split_by(min(FINER_CAPS_MB)):
                for key in bucket.key:
                    self._before_gradient(key, functools.partial(recorder.note_gradient, key))

    def close(self) -> None:
        self._take_off()
        self._accumulators.clear()
        _RECORDERS.discard(self._recorder)
        if not _RECORDERS:
            _remove(_STEP_HOOKS)

    def _before_gradient(self, key: int, note: Callable[[], None]) -> None:
        if (accumulator := self._accumulators.get(key)) is not None:
            self._handles.append(accumulator.register_prehook(functools.partial(_call, note)))


@never_compiled
def _call(note: Callable[[], None], *_: object) -> None:
    note()


def _note_backward(recorder: Recorder) -> None:
    recorder.begin_backward()
    at_end_of_backward(functools.partial(_call, recorder.end_pass))


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()
