"""Gradients that are still on their way, and what has been asked of them meanwhile.

A gradient's values land in DDP's bucket. Whatever would have happened to them is noted in its
group, and done in that order once the group has arrived. That is a wait on this rank alone.
"""

import collections
import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from bucketline import _text
from bucketline._comm.context import Work, succeeds_by
from bucketline._hook.ddp.compiler import never_compiled
from bucketline._hook.delivery.deferred import guards
from bucketline._hook.delivery.deferred.guards import Reader
from bucketline._hook.delivery.deferred.waits import Waits

Action = Callable[[list["LateGradient"]], None]
_trace_into: Callable[[object], None] = vars(torch._C)["_set_tracing_state"]


class LateGradient:
    """The keeper of one parameter in a deferred group.

    Its norm from the ranks' shares differs in the last bits from one computed here. So all ranks
    must answer from the shares until the step, even one that has looked at the gradient.
    """

    __slots__ = (
        *("parameter", "values", "proxy", "group", "index"),
        *("is_owed", "shares_norm", "is_updating", "is_hidden", "_fingerprint"),
    )
    proxy: torch.Tensor

    def __init__(
        self, parameter: torch.Tensor, values: torch.Tensor, group: "LateGroup", index: int
    ) -> None:
        self.parameter, self.values, self.group, self.index = parameter, values, group, index
        self.is_owed = False  # `.grad` has yet to get the values
        self.shares_norm = False
        self.is_updating = False  # the optimizer's step has yet to be done
        self.is_hidden = False  # from the step that is running
        self._fingerprint: torch.Tensor | None = None

    def refresh(self) -> None:
        """Sets the guard that its state needs."""
        if self.is_updating or self.is_owed or self.shares_norm:
            guards.guard(self.parameter, self, values=self.is_updating)
        else:
            guards.unguard(self.parameter)

    def before_use(self, cause: str) -> None:
        if self.is_updating:
            self.group.settle(cause)

    def gradient_for(self, reader: Reader) -> torch.Tensor | None:
        if reader is Reader.KNOWN and self.is_owed:
            return self.proxy
        if reader is Reader.OPTIMIZER and self.is_hidden:
            return None
        gradient = self.deliver("reading a gradient")
        is_proxied = reader is Reader.KNOWN and self.shares_norm and gradient is not None
        return self.proxy if is_proxied else gradient

    def forget_gradient(self) -> None:
        if self.is_owed:
            self.is_owed = self.shares_norm = False
            if not self.is_updating:
                self.refresh()

    def forget_if_unwritten(self, version: int | None) -> None:
        """DDP leaves `.grad` alone if no rank used the parameter, unless it lies in the bucket."""
        gradient = guards.real_gradient(self.parameter)
        if gradient is None or (gradient._version == version and not self.is_in_bucket(gradient)):
            self.forget_gradient()

    def is_in_bucket(self, gradient: torch.Tensor) -> bool:
        return gradient.data_ptr() == self.values.data_ptr()

    def deliver(self, cause: str | None) -> torch.Tensor | None:
        """The real gradient, with its values in place."""
        gradient = guards.real_gradient(self.parameter)
        if not self.is_owed or gradient is None:
            return gradient
        self.group.settle(cause)
        with self.group.backlog.working():
            if self.is_owed:
                if not self.is_in_bucket(gradient):
                    gradient.copy_(self.values)
                self.is_owed = False
                self.take_fingerprint()
                self.refresh()
        return gradient

    def release(self, cause: str | None) -> None:
        """Makes it a plain parameter again. All ranks must do so between the same two norms."""
        self.shares_norm = False
        self.deliver(cause)
        if self.is_updating:
            self.group.settle(cause)
        self.refresh()

    def take_fingerprint(self) -> None:
        self._fingerprint = self._own_norm() if self.shares_norm else None

    def has_shared_norm(self) -> bool:
        """A change that leaves its own norm as it was does no harm to the shared one either."""
        if self.is_owed or not self.shares_norm:
            return self.shares_norm
        now, then = self._own_norm(), self._fingerprint
        return now is not None and then is not None and torch.equal(now, then)

    def _own_norm(self) -> torch.Tensor | None:
        gradient = guards.real_gradient(self.parameter)
        if gradient is None:
            return None
        wide = torch.promote_types(gradient.dtype, torch.float32)
        norm: torch.Tensor = torch.linalg.vector_norm(gradient, dtype=wide)
        return norm


class LateGroup:
    """The gradients that one all-gather brings. It serves step after step."""

    squares: torch.Tensor  # of each gradient's norm, as it will be after what has been noted

    def __init__(
        self, backlog: "Backlog", views: Iterable[tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        self.backlog = backlog
        self.gradients = [
            LateGradient(parameter, values, self, index)
            for index, (parameter, values) in enumerate(views)
        ]
        self.works: list[Work] = []
        self.reach = 0.0  # the share of the step's late bytes that arrive no later than these
        self._noted: collections.deque[tuple[Action, list[LateGradient]]] = collections.deque()
        self._is_running = False

    @property
    def is_settled(self) -> bool:
        return not self.works and not self._noted

    def note(self, action: Action, gradients: list[LateGradient]) -> None:
        self._noted.append((action, gradients))

    def settle(self, cause: str | None) -> None:
        """Waits for the values, and does what was noted. `cause` is for the report."""
        backlog = self.backlog
        with backlog.lock:
            # A signal handler may come here from the middle of an update.
            if self.is_settled or self._is_running:
                return
            with backlog.waits.timing(cause, self.reach) as has_arrived, backlog.working():
                try:
                    for work in self.works:
                        work.wait()
                except BaseException:
                    backlog.salvage()
                    raise
                self.works = []
                has_arrived()
                self._run_noted()
            backlog.tidy()

    def drop(self) -> int:
        """Gives up what will never arrive. Returns the number of updates that are lost."""
        lost = sum(each.is_updating for each in self.gradients)
        self.works = []
        self._noted.clear()
        for each in self.gradients:
            if each.is_owed:
                guards.set_real_gradient(each.parameter, None)
            each.is_owed = each.shares_norm = each.is_updating = False
            each.refresh()
        return lost

    def _run_noted(self) -> None:
        self._is_running = True
        try:
            while self._noted:
                action, gradients = self._noted.popleft()
                action(gradients)
        finally:
            self._is_running = False


class Backlog:
    """The late groups of one hook's last step."""

    def __init__(self, tables: guards.Tables, waits: Waits) -> None:
        self.tables = tables
        self.waits = waits
        self.has_failed = False
        self.lock = threading.RLock()
        self.groups: Sequence[LateGroup] = ()  # in the order they arrive
        self.by_parameter: dict[int, LateGradient] = {}
        self.updates = 0  # parameters whose step is pending
        self.when_updated: list[Callable[[], None]] = []
        self.stream: torch.cuda.Stream | None = None  # on which the step would have run

    def is_guarding(self) -> bool:
        gradients = (each for group in self.groups for each in group.gradients)
        return any(each.is_updating or each.is_owed or each.shares_norm for each in gradients)

    def before_accumulating(self, _: object) -> None:
        if self.groups:
            self.release_all()

    def update_all(self, cause: str | None) -> None:
        for group in self.groups if self.updates else ():
            if any(each.is_updating for each in group.gradients):
                group.settle(cause)

    def deliver_all(self, cause: str | None) -> None:
        """Leaves nothing pending. One rank may do that alone."""
        for group in self.groups:
            group.settle(cause)
            for each in group.gradients:
                each.deliver(cause)

    @never_compiled
    def release_all(self) -> None:
        for group in self.groups:
            group.settle(None)
            for each in group.gradients:
                if each.is_owed or each.shares_norm:
                    each.release(None)
        self.groups = ()

    def salvage(self) -> None:
        """After a failure it keeps what has arrived, so that the model can still be saved."""
        self.has_failed = True
        failed = [
            group for group in self.groups if not all(succeeds_by(work, 0) for work in group.works)
        ]
        lost = sum(group.drop() for group in failed)
        self.updates -= lost
        self.release_all()
        self.tidy()
        if lost:
            warnings.warn(
                f"the last step's update is missing from {_text.count(lost, 'parameter')}, "
                "because the gradients never arrived",
                stacklevel=2,
            )

    def tidy(self) -> None:
        if not self.updates:
            self.tables.unguard()
            while self.when_updated:
                self.when_updated.pop()()

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Sets aside all that is in force around the user's code, which may be a forward pass."""
        tracing = torch._C._get_tracing_state()
        with (
            self.lock,
            torch.inference_mode(False),
            torch.no_grad(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableAutocast(),
            torch._C._DisableFuncTorch(),
            _on(self.stream),
        ):
            _trace_into(None)
            try:
                yield
            finally:
                _trace_into(tracing)


@contextlib.contextmanager
def _on(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """The caller's stream then waits for this one."""
    if stream is None or (current := torch.cuda.current_stream(stream.device)) == stream:
        yield
        return
    with torch.cuda.stream(stream):
        yield
    current.wait_stream(stream)
