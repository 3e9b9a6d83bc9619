"""Finds ranks that disagree at set-up: on an option, or on who is in the group."""

import json
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch.distributed as dist

from bucketline._errors import MismatchError

# How long a rank 0 that has heard of a dispute waits for the other ranks that it concerns.
_HEARING_SECONDS = 3.0
# One that does not answer within this time is taken for a dead job's.
_ANSWER_SECONDS = 1.0
_PAUSE_SECONDS = 0.02

# The meeting of each open group of the backend, by dispatcher and oldest first. Ranks that have one
# in common belong to the same run of the job.
OPEN_GROUPS: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


def list_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def check_settings(everyone: Sequence[Mapping[str, object]]) -> None:
    for name in dict.fromkeys(name for settings in everyone for name in settings):
        subject = "Bucketline's version" if name == "version" else name
        _check(subject, {rank: settings.get(name) for rank, settings in enumerate(everyone)})


def _check(subject: str, values: Mapping[int, object]) -> None:
    parties = defaultdict(list)
    for rank in sorted(values):
        parties[repr(values[rank])].append(rank)
    if len(parties) == 1:
        return
    ordered = sorted(parties.items(), key=lambda party: len(party[1]))
    is_tied = len(ordered[-1][1]) == len(ordered[-2][1])
    odd = sorted(rank for _, ranks in (ordered if is_tied else ordered[:-1]) for rank in ranks)
    sides = "; ".join(f"{value} on {list_ranks(ranks)}" for value, ranks in ordered)
    raise MismatchError(f"the ranks disagree on {subject} at set-up: {sides}", odd)


class Membership:
    """Who is in the group, by this rank's account and in the job's numbers. It may not know.

    Groups of one name share a store, so a rank may find a meeting with other members there. That
    may be an earlier job's. So the rank only files its dissent, and a live rank 0 answers it.
    """

    def __init__(self, store: dist.Store, rank: int, members: Sequence[int]) -> None:
        self._store = store
        self._members = list(members)
        self._job_rank = members[rank] if members else rank
        self._looked_at: str | None = None
        self._others: list[int] = []  # that meeting's members, if they differ
        self._is_this_runs = self._has_dissented = False

    def announce(self, meeting: str) -> None:
        oldest = next(OPEN_GROUPS.values(), None)
        self._store.set(_key(meeting, "members"), json.dumps([self._members, oldest]))

    def is_foreign(self, meeting: str) -> bool:
        """Whether it has other members. Raises once that is known to be a disagreement."""
        if meeting != self._looked_at:
            self._look_at(meeting)
        if not self._others:
            return False
        if self._has_dissented and self._has(meeting, "views"):
            _raise_for(dict(json.loads(self._store.get(_key(meeting, "views")))))
        if self._is_this_runs and self._is_closed(meeting):
            _raise_for({self._others[0]: self._others, self._job_rank: self._members})
        return True

    def give_way_to(self, meeting: str) -> None:
        """For a rank 0 that is about to replace that meeting with its own."""
        start = time.monotonic()
        while self.is_foreign(meeting) and self._has_dissented and not self._is_closed(meeting):
            is_alive = self._is_this_runs or self._has(meeting, "hearing")
            if time.monotonic() - start > _ANSWER_SECONDS + 2 * _HEARING_SECONDS * is_alive:
                return
            time.sleep(_PAUSE_SECONDS)
        self.is_foreign(meeting)

    def raise_if_disputed(self, meeting: str, has_joined: Callable[[int], bool]) -> None:
        """For the meeting's rank 0, which numbers those who have joined it within the group."""
        if not self._members or not self._has(meeting, "dissent"):
            return
        self._store.set(_key(meeting, "hearing"), "")
        views = {self._job_rank: self._members}
        concerned = {*self._members, *json.loads(self._store.get(_key(meeting, "dissent")))}
        deadline = time.monotonic() + _HEARING_SECONDS
        while (unheard := concerned - views.keys()) and time.monotonic() < deadline:
            for rank in unheard:
                if self._has(meeting, f"dissent/{rank}"):
                    views[rank] = json.loads(self._store.get(_key(meeting, f"dissent/{rank}")))
                    concerned.update(views[rank])
                elif rank in self._members and has_joined(self._members.index(rank)):
                    views[rank] = self._members
            time.sleep(_PAUSE_SECONDS)
        self._store.set(_key(meeting, "views"), json.dumps(list(views.items())))
        _raise_for(views)

    def doubt(self) -> str:
        """For a timeout's message."""
        if not self._others:
            return ""
        return f". The last group of this name had the ranks {self._others}, not {self._members}"

    def _look_at(self, meeting: str) -> None:
        self._looked_at, self._others, self._has_dissented = meeting, [], False
        if not self._members or not self._has(meeting, "members"):
            return
        members, open_group = json.loads(self._store.get(_key(meeting, "members")))
        if not members or members == self._members:
            return
        self._others = members
        self._is_this_runs = open_group in OPEN_GROUPS.values()
        if not self._is_closed(meeting):
            for item in (f"dissent/{self._job_rank}", "dissent"):
                self._store.set(_key(meeting, item), json.dumps(self._members))
            self._has_dissented = True

    def _is_closed(self, meeting: str) -> bool:
        return any(self._has(meeting, item) for item in ("1/all", "failure", "views"))

    def _has(self, meeting: str, item: str) -> bool:
        return self._store.check([_key(meeting, item)])


def _key(meeting: str, item: str) -> str:
    return f"bucketline/{meeting}/{item}"


def _raise_for(views: Mapping[int, list[int]]) -> None:
    _check("the group's members", views)
