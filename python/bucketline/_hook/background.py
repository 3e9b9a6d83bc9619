"""Runs work that takes several rounds with the other ranks, without the training thread.

Stock DDP has started all of a module's calls when its last bucket returns. A rank may therefore
wait for one module while another rank waits for a second, in the same backward pass or another.
If the training thread had yet to start a later round for the first module, both would wait forever.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

_Result = TypeVar("_Result")

_LAST_THREADS: weakref.WeakKeyDictionary[object, threading.Thread] = weakref.WeakKeyDictionary()


class Background(Generic[_Result]):
    """Jobs with the same `queue` run one after another, in the order in which they were made.

    Without `on_thread`, the job runs when its result is asked for. A GPU needs that, since all
    ranks must launch its calls in one order.
    """

    def __init__(self, job: Callable[[], _Result], *, queue: object, on_thread: bool) -> None:
        self._job: Callable[[], _Result] | None = job
        self._on_thread, self._before = on_thread, _LAST_THREADS.get(queue)
        self._future: Future[_Result] = Future()
        if on_thread:
            # A daemon, so that Ctrl-C ends the program while it waits for another rank.
            thread = threading.Thread(target=self._run, name="bucketline-hook", daemon=True)
            _LAST_THREADS[queue] = thread
            thread.start()

    def result(self) -> _Result:
        if not self._on_thread:
            self._run()
        return self._future.result()

    def _run(self) -> None:
        job, self._job = self._job, None
        if job is None:
            return
        try:
            if self._before is not None:
                self._before.join()
            self._future.set_result(job())
        except BaseException as error:
            self._future.set_exception(error)
