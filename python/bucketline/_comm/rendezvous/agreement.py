"""Finds ranks that disagree at set-up: on an option, or on who is in the group."""

import functools
import hashlib
import json
import time
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch.distributed as dist

from bucketline._errors import MismatchError

# The name of each open group of the backend, by dispatcher and oldest first. Ranks that have one in
# common belong to the same run of the job.
OPEN_GROUPS: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()

# How long ranks that disagree on the members wait for the others, so as to name the minority.
_SECONDS_FOR_LATECOMERS = 3.0
_VIEWS = "bucketline/views"


def list_ranks(ranks: list[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def check_settings(everyone: Sequence[Mapping[str, object]]) -> None:
    for name in dict.fromkeys(name for settings in everyone for name in settings):
        _check(name, {rank: settings.get(name) for rank, settings in enumerate(everyone)})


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
    """Compares the ranks' views of who is in the group, in the job's numbers.

    Groups of one name share a store, in which one key maps ranks to the digests of their views.
    What a rank finds there may be an earlier job's, so it overwrites that. Any view that appears
    later is a live rank's. Views without a common rank are separate groups, as in new_subgroups().
    """

    def __init__(self, store: dist.Store, job_rank: int, members: Sequence[int]) -> None:
        self._store, self._members = store, list(members)
        self._members_of = functools.cache(lambda key: json.loads(store.get(f"bucketline/{key}")))
        self.digest = hashlib.sha256(repr(self._members).encode()).hexdigest()[:16]
        self._views = {job_rank: self.digest}
        self.hint = ""  # for a timeout's message
        if not members:  # a group made by hand does not know them
            return
        store.set(f"bucketline/{self.digest}", json.dumps(self._members))
        open_group, found = json.loads(store.compare_set(_VIEWS, "", _encode(self._views)))
        if open_group not in OPEN_GROUPS.values():
            store.set(_VIEWS, _encode(self._views))
            if others := self._rivals(dict(found)):
                self.hint = f". The last group of this name had the ranks {min(others.values())}"

    def check(self) -> None:
        """Raises if a live rank has another view, once the ranks concerned have added theirs."""
        deadline = time.monotonic() + _SECONDS_FOR_LATECOMERS
        while self._members:
            text, stored = self._read()
            rivals = self._rivals(merged := stored | self._views)
            if not rivals and self.digest in stored.values():
                return
            self._views = merged
            is_stored = self._replace(text, merged)
            if not rivals:
                return
            views = {rank: self._members for rank in merged if merged[rank] == self.digest} | rivals
            is_complete = views.keys() >= {rank for view in views.values() for rank in view}
            if (is_stored and is_complete) or time.monotonic() > deadline:
                _check("the group's members", views)
            time.sleep(0.02)

    def confirm(self) -> None:
        """Records that all members have come with this view, for a rank that comes with another."""
        while self._members:
            text, stored = self._read()
            if self._replace(text, stored | dict.fromkeys(self._members, self.digest)):
                return

    def _rivals(self, views: Mapping[int, str]) -> dict[int, list[int]]:
        """The other views that share a rank with this one."""
        others, own = {*views.values()} - {self.digest}, set(self._members)
        keys = {key for key in others if not own.isdisjoint(self._members_of(key))}
        return {rank: self._members_of(key) for rank, key in views.items() if key in keys}

    def _read(self) -> tuple[str, dict[int, str]]:
        text = self._store.get(_VIEWS).decode()
        return text, dict(json.loads(text)[1])

    def _replace(self, text: str, views: Mapping[int, str]) -> bool:
        return self._store.compare_set(_VIEWS, text, new := _encode(views)).decode() == new


def _encode(views: Mapping[int, str]) -> str:
    return json.dumps([next(OPEN_GROUPS.values(), None), sorted(views.items())])
