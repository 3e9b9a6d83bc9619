"""Exchanges small values between the ranks of a group, over the group's store.

A store, unlike a collective, shows who is missing. It also outlives failed set-ups and restarted
jobs, so nothing is counted: rank 0 opens each meeting under a fresh name, which the others follow.
"""

import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from bucketline import _core
from bucketline._comm.rendezvous.agreement import Membership, list_ranks
from bucketline._comm.rendezvous.lifelines import Hub, Spoke
from bucketline._errors import CollectiveTimeout, Error, MismatchError, PeerError

_CURRENT = "bucketline/meeting"
_ERRORS = {kind.__name__: kind for kind in (CollectiveTimeout, MismatchError, PeerError)}
# Rank 0 may host the store, which must not vanish before the others have read of a failure.
_LINGER_SECONDS = 0.3


def _death_of(ranks: list[int]) -> PeerError:
    return PeerError(f"{list_ranks(ranks)} died during set-up", ranks)


class Meeting:
    """One meeting. All ranks call `exchange` equally often."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        world_size: int,
        timeout: float,
        members: Sequence[int] = (),
    ) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._timeout = timeout
        self._membership = Membership(store, rank, members)
        self._name: str | None = None
        self._round = 0
        self._has_lingered = False
        self._missed_failure: str | None = None  # its key
        self._lifelines: Hub | Spoke | None = None
        self._is_last_round = False

    @property
    def name(self) -> str:
        return self._name or ""

    def exchange(self, value: Any) -> list[Any]:
        """Returns every rank's value. Values are JSON, so that nothing is ever unpickled."""
        values: list[Any] = self.summarize(value, list)
        return values

    def summarize(self, value: Any, summary: Callable[[list[Any]], Any]) -> Any:
        """Returns what rank 0 makes of all values, which spares each rank reading them all."""
        self._round += 1
        entry = json.dumps(value)
        with self.sharing_failures():
            return self._lead(entry, summary) if self._rank == 0 else self._follow(entry)

    def conclude(self) -> None:
        """Returns on all ranks or on none. Rank 0, which may host the store, is the last to go."""
        self.summarize(None, len)
        self._round += 1
        self._is_last_round = True
        with self.sharing_failures():
            if self._rank == 0:
                self._lead("null", len)
            else:
                self._store.set(self._entry_key(self._rank), "null")

    def drop_lifelines(self) -> None:
        """Call it after `conclude`, or once a failure is shared: before, it looks like death."""
        lifelines, self._lifelines = self._lifelines, None
        if lifelines is not None:
            lifelines.close()

    def raise_known_failure(self) -> None:
        """Raises if another rank has given up or died."""
        # In this order, since a rank that leaves in good order writes to the store first.
        lost = self._lost_ranks()
        if self._has_failed():
            raise self._recorded(self._key("failure"))
        if self._is_last_round:
            lost = [rank for rank in lost if not self._store.check([self._entry_key(rank)])]
        if lost:
            raise _death_of(lost)

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Tells the other ranks of an exception, so that they need not wait for the timeout."""
        try:
            yield
        except dist.DistError as error:
            with contextlib.suppress(dist.DistError):
                if lost := self._lost_ranks():
                    raise _death_of(lost) from error
            # The store's host is rank 0 of the whole job, or the launcher.
            is_whole_job = dist.is_initialized() and dist.get_world_size() == self._world_size
            message = f"the store, which the job's rank 0 usually hosts, failed: {error}"
            raise PeerError(message, [0] if is_whole_job else []) from error
        except BaseException as error:
            # The store itself may be what failed.
            with contextlib.suppress(RuntimeError):
                self._share(error)
            raise

    def _share(self, error: BaseException) -> None:
        if self._name is None:
            return
        if isinstance(error, Error) and error.ranks:
            failure = (type(error).__name__, str(error), error.ranks)
        else:
            cause = str(error) or type(error).__name__
            failure = ("PeerError", f"rank {self._rank} failed in set-up: {cause}", (self._rank,))
        self._store.compare_set(self._key("failure"), "", json.dumps(failure))
        if self._rank == 0 and not self._has_lingered:
            self._has_lingered = True
            time.sleep(_LINGER_SECONDS)

    def _key(self, item: object) -> str:
        return f"bucketline/{self._name}/{item}"

    def _entry_key(self, rank: int | str) -> str:
        return self._key(f"{self._round}/{rank}")

    def _lifeline_store(self) -> dist.Store:
        return dist.PrefixStore(self._key("lifelines"), self._store)

    def _lost_ranks(self) -> list[int]:
        return [] if self._lifelines is None else self._lifelines.lost_ranks()

    def _open(self) -> None:
        self._name = name = f"{secrets.token_hex(8)}-of-{self._world_size}"
        self._lifelines = Hub(self._lifeline_store(), self._world_size)
        self._membership.announce(name)
        last = ""
        while (last := self._store.compare_set(_CURRENT, last, name).decode()) != name:
            self._membership.give_way_to(last)

    def _lead(self, entry: str, summary: Callable[[list[Any]], Any]) -> Any:
        def have_all_come() -> bool:
            if self._round == 1:
                self._membership.raise_if_disputed(
                    self.name, lambda rank: self._store.check([keys[rank]])
                )
            return self._store.check(keys)

        if self._name is None:
            self._open()
        keys = [self._entry_key(rank) for rank in range(self._world_size)]
        self._store.set(keys[0], entry)
        self._wait(have_all_come)
        answer = json.dumps(summary([json.loads(self._store.get(key)) for key in keys]))
        self._store.set(self._entry_key("all"), answer)
        return json.loads(answer)

    def _follow(self, entry: str) -> Any:
        def is_answered() -> bool:
            if self._round == 1:
                self._join_current_meeting(entry)
            return self._name is not None and self._store.check([self._entry_key("all")])

        if self._round > 1:
            self._store.set(self._entry_key(self._rank), entry)
        self._wait(is_answered)
        return json.loads(self._store.get(self._entry_key("all")))

    def _join_current_meeting(self, entry: str) -> None:
        if not self._store.check([_CURRENT]):
            return
        name = self._store.get(_CURRENT).decode()
        if name == self._name or self._has_failed() or self._membership.is_foreign(name):
            return
        # A meeting is old if it has another size, if this rank has been to it, or if it failed.
        _, has_size, size = name.partition("-of-")
        if has_size and size != str(self._world_size):
            return
        if self._store.check([f"bucketline/{name}/1/{self._rank}"]):
            return
        if self._store.check([failure := f"bucketline/{name}/failure"]):
            self._missed_failure = failure
            return
        self.drop_lifelines()
        self._name, self._missed_failure = name, None
        # An older rank 0 has no lifelines, and must get as far as comparing versions.
        if has_size:
            self._lifelines = Spoke(self._lifeline_store(), self._rank)
        self._store.set(self._entry_key(self._rank), entry)

    def _has_failed(self) -> bool:
        return self._name is not None and self._store.check([self._key("failure")])

    def _wait(self, is_ready: Callable[[], bool]) -> None:
        # Polling, unlike the store's own wait, lets Ctrl-C through.
        waited, last_tick, pause = 0.0, time.monotonic(), 0.0002
        while not is_ready():
            self.raise_known_failure()
            tick = time.monotonic()
            waited, last_tick = waited + min(tick - last_tick, _core.LONGEST_TICK), tick
            if waited > self._timeout:
                raise self._explain_timeout()
            time.sleep(pause)
            pause = min(1.5 * pause, 0.05)
        self._lost_ranks()  # this also makes lifelines, which must not depend on having to wait

    def _explain_timeout(self) -> Error:
        if self._missed_failure is not None:
            error = self._recorded(self._missed_failure)
            message = f"the last set-up failed, and rank 0 has not begun another: {error}"
            return type(error)(message, error.ranks)
        ranks = range(self._world_size) if self._name is not None else ()
        absent = [rank for rank in ranks if not self._store.check([self._entry_key(rank)])] or [0]
        return CollectiveTimeout(
            f"{list_ranks(absent)} did not arrive at set-up within {self._timeout:g} s; "
            "every rank of the group must create the communicator or the hook"
            + self._membership.doubt(),
            absent,
        )

    def _recorded(self, key: str) -> Error:
        kind, message, ranks = json.loads(self._store.get(key))
        return _ERRORS.get(kind, Error)(message, ranks)
