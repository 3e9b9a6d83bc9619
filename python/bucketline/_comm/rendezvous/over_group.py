"""The rendezvous of a group without a working store. An absent rank is its backend's to report."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from bucketline import _core
from bucketline._comm.rendezvous.addresses import innermost
from bucketline._comm.rendezvous.failures import decode_failure, encode_failure


class GroupRendezvous:
    """Has the methods of StoreRendezvous."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._others_expect_a_round = True

    def arrive(self) -> None:
        """The first all-gather waits for all ranks."""

    def summarize(self, value: Any, summary: Callable[[list[Any]], Any]) -> Any:
        self._others_expect_a_round = False
        entries = [json.loads(text) for text in self._all_gather(json.dumps({"value": value}))]
        if failures := [entry["failure"] for entry in entries if "failure" in entry]:
            raise decode_failure(failures[0])
        self._others_expect_a_round = True
        return summary([entry["value"] for entry in entries])

    def connect(self, make: Callable[[Callable[[], None]], _core.Dispatcher]) -> _core.Dispatcher:
        self._others_expect_a_round = False
        return make(lambda: None)

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._others_expect_a_round:
                self._all_gather(json.dumps({"failure": encode_failure(error, self._group.rank())}))
            raise

    def _all_gather(self, text: str) -> list[str] | list[bytes]:
        """Torch's all_gather_object would unpickle."""
        group, store = self._group, self._group.get_group_store()
        kinds = [device.type for device in group._device_types]
        if group.size() == 1:
            return [text]
        # Our backend's own group has no collectives yet, but every store has these three methods.
        if not kinds and type(innermost(store)) not in (type(None), dist.Store):
            turn = f"bucketline/turn-{store.add(f'bucketline/turns/{group.rank()}', 1)}"
            store.set(f"{turn}/{group.rank()}", text)
            return [store.get(f"{turn}/{rank}") for rank in range(group.size())]
        if not kinds and type(group) is dist.ProcessGroup:
            raise ValueError(
                "process_group has neither a store nor a backend to exchange addresses"
            )

        def gather(values: list[int], dtype: torch.dtype) -> list[list[int]]:
            own = torch.tensor(values, dtype=dtype, device=device)
            dist.all_gather(
                rows := [torch.empty_like(own) for _ in range(group.size())], own, group
            )
            return [row.tolist() for row in rows]

        device = "cpu" if "cpu" in kinds or not kinds else kinds[0]
        (longest,) = max(gather([len(text)], torch.int64))
        return [bytes(row) for row in gather(list(text.ljust(longest).encode()), torch.uint8)]
