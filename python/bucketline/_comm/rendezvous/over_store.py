"""The rendezvous over a group's store, which unlike a collective shows who is missing.

A store outlives failed set-ups and restarted jobs. So rank 0 begins each attempt under a fresh
name, which the others follow. They only poll, since a store's own wait would block Ctrl-C.
"""

import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from bucketline import _core
from bucketline._comm.rendezvous.addresses import Listener, is_routable
from bucketline._comm.rendezvous.agreement import Membership, list_ranks
from bucketline._comm.rendezvous.failures import decode_failure, encode_failure
from bucketline._comm.rendezvous.machine import network_id
from bucketline._errors import CollectiveTimeout, Error, PeerError

# Rank 0 may host the store, which must not vanish before the others have read of a failure.
_LINGER_SECONDS = 0.3
_LAST_ROUND = -1  # in which a rank only says that it is done


class StoreRendezvous:
    """Rank 0 watches the other ranks' listeners for a death, and they watch rank 0's."""

    def __init__(
        self,
        store: dist.Store,
        group: dist.ProcessGroup,
        members: Sequence[int],
        listener: Listener,
        timeout: float,
    ) -> None:
        self._store, self._members, self._listener = store, members, listener
        self._rank, self._size, self._timeout = group.rank(), group.size(), timeout
        self._attempt = self._hint = ""
        self._round = 0
        self._probes: dict[int, _core.LivenessProbe] = {}
        self._missed_failure: bytes | None = None

    def arrive(self) -> None:
        """Returns once all ranks have joined one attempt."""
        job_rank = self._members[self._rank] if self._members else self._rank
        membership = Membership(self._store, job_rank, self._members)
        self._hint, newest = membership.hint, f"bucketline/{membership.digest}/{self._size}"
        if self._rank != 0:
            self._wait(lambda: self._join(newest), membership.check)
            return
        self._attempt, proposal = secrets.token_hex(8), None
        with contextlib.suppress(Error):  # the next round raises it on all ranks
            proposal = self._listener.propose_address()
        self._store.set(self._entry(0), "null")
        invitation = [self._attempt, self._listener.local_name, network_id(), proposal]
        self._store.set(newest, json.dumps(invitation))
        missing = set(range(1, self._size))
        self._wait(lambda: self._admit(missing), membership.check)
        membership.confirm()
        self._store.set(self._entry("all"), "null")

    def summarize(self, value: Any, summary: Callable[[list[Any]], Any]) -> Any:
        """Returns what rank 0 makes of all ranks' values. All are JSON, so nothing is unpickled."""
        self._round += 1
        entries = self._hand_in(value)
        if self._rank == 0:
            result = summary([json.loads(self._store.get(entry)) for entry in entries])
            self._store.set(self._entry("all"), json.dumps(result))
        self._wait(lambda: self._store.check([self._entry("all")]))
        return json.loads(self._store.get(self._entry("all")))

    def connect(self, make: Callable[[Callable[[], None]], _core.Dispatcher]) -> _core.Dispatcher:
        """Returns on all ranks or on none. Rank 0, which may host the store, is the last to go."""
        dispatcher = make(self._raise_known_failure)
        try:
            self.summarize(None, len)
            self._round = _LAST_ROUND
            self._hand_in(None)
        except BaseException:
            dispatcher.close(None)
            raise
        return dispatcher

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Tells the other ranks of an exception, so that they need not wait for the timeout."""
        try:
            yield
        except dist.DistError as error:
            if dead := [rank for rank, probe in self._probes.items() if probe.is_dead()]:
                raise _death_of(dead) from error
            if self._share(error):  # so the fault was this rank's, such as a lack of descriptors
                raise decode_failure(encode_failure(error, self._rank)) from error
            # The store's host is rank 0 of the whole job, or the launcher.
            is_whole_job = dist.is_initialized() and dist.get_world_size() == self._size
            message = f"the store, which the job's rank 0 usually hosts, failed: {error}"
            raise PeerError(message, [0] if is_whole_job else []) from error
        except BaseException as error:
            self._share(error)
            raise
        finally:
            self._probes.clear()

    def _share(self, error: BaseException) -> bool:
        self._probes.clear()  # a FileStore needs a free descriptor
        if self._attempt:
            with contextlib.suppress(RuntimeError):  # the store itself may have failed
                self._store.compare_set(self._key("failure"), "", encode_failure(error, self._rank))
                time.sleep(_LINGER_SECONDS if self._rank == 0 else 0)
                return True
        return False

    def _hand_in(self, value: Any) -> list[str]:
        """On rank 0, waits for all ranks' entries of this round, and returns their keys."""
        self._store.set(self._entry(self._rank), json.dumps(value))
        entries = [self._entry(rank) for rank in range(self._size) if self._rank == 0]
        self._wait(lambda: not entries or self._store.check(entries))
        return entries

    def _key(self, item: str) -> str:
        return f"bucketline/{self._attempt}/{item}"

    def _entry(self, rank: int | str) -> str:
        return self._key(f"{self._round}/{rank}")

    def _read(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def _join(self, newest: str) -> bool:
        """Moves on to rank 0's newest attempt. True once all ranks are in it."""
        attempt, *rank_0 = json.loads(self._read(newest) or '[""]')
        is_new = attempt != self._attempt and not self._read(self._key("failure"))
        # An attempt that this rank has been in, or that has failed, may be an earlier job's.
        if is_new and not self._read(f"bucketline/{attempt}/0/{self._rank}"):
            self._missed_failure = self._read(f"bucketline/{attempt}/failure")
            if self._missed_failure is None:
                self._attempt, self._probes = attempt, {}
                self._store.set(self._entry(self._rank), json.dumps(self._watch_rank_0(*rank_0)))
        is_complete = self._store.check([self._entry("all")])
        if not self._probes and (address := self._read(self._key("address"))):
            self._probes[0] = _core.LivenessProbe(*json.loads(address))
        return is_complete

    def _watch_rank_0(self, local_name: str, network: str, ip: str | None) -> Sequence[object]:
        """Returns the address at which rank 0 can watch this rank in turn, if there is one."""
        if _core.is_on_this_host(local_name):
            self._probes[0] = _core.LivenessProbe(local_name)
            return [self._listener.local_name]
        return self._listen_towards(ip) if network != network_id() else []

    def _admit(self, missing: set[int]) -> bool:
        for rank in sorted(missing):
            if (entry := self._read(self._entry(rank))) is None:
                continue
            missing.remove(rank)
            if address := json.loads(entry):
                self._probes[rank] = _core.LivenessProbe(*address)
            is_first_remote = len(address) == 2 and not self._read(self._key("address"))
            if is_first_remote and (own := self._listen_towards(address[0])):
                self._store.set(self._key("address"), json.dumps(own))
        return not missing

    def _listen_towards(self, ip: str | None) -> Sequence[object]:
        """Without an address set-up goes on, and only its timeout names a dead rank."""
        with contextlib.suppress(Error):
            own = self._listener.listen([ip])
            return own if is_routable(own[0]) else []
        return []

    def _raise_known_failure(self) -> None:
        # In this order, since a rank that leaves alive writes to the store first.
        gone = sorted(rank for rank, probe in self._probes.items() if probe.is_dead())
        if failure := self._read(self._key("failure")):
            raise decode_failure(failure)
        if dead := [rank for rank in gone if not self._read(self._key(f"{_LAST_ROUND}/{rank}"))]:
            raise _death_of(dead)

    def _wait(self, is_ready: Callable[[], bool], check: Callable[[], None] = lambda: None) -> None:
        waited, last_tick, pause = 0.0, time.monotonic(), 0.0002
        check()
        while not is_ready():
            self._raise_known_failure()
            tick = time.monotonic()
            waited, last_tick = waited + min(tick - last_tick, _core.LONGEST_TICK), tick
            if waited > self._timeout:
                raise self._explain_timeout()
            time.sleep(pause := min(1.5 * pause, 0.05))
            check()

    def _explain_timeout(self) -> Error:
        if self._missed_failure is not None:
            error = decode_failure(self._missed_failure)
            message = f"the last set-up failed, and rank 0 has not begun another: {error}"
            return type(error)(message, error.ranks)
        ranks = range(self._size) if self._attempt else ()
        absent = [rank for rank in ranks if not self._store.check([self._entry(rank)])] or [0]
        return CollectiveTimeout(
            f"{list_ranks(absent)} did not arrive at set-up within {self._timeout:g} s; every rank "
            "of the group must create the communicator or the hook, and pass the same ranks to "
            f"new_group{self._hint}",
            absent,
        )


def _death_of(ranks: list[int]) -> PeerError:
    return PeerError(f"{list_ranks(ranks)} died during set-up", ranks)
