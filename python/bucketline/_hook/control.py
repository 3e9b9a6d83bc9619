"""The small messages by which the ranks' hooks stay in agreement.

Only hook calls may lead here: a rank that has joined makes those, and nothing else.
"""

from collections.abc import Callable, Sequence

import torch

from bucketline._comm.context import Context, Work


class AsyncResult:
    """Numbers that are being all-reduced while training goes on."""

    def __init__(self, values: torch.Tensor, work: Work) -> None:
        self._values = values
        self.work = work

    def result(self) -> list[float]:
        self.work.wait()
        return self._values.tolist()


class Control:
    def __init__(self, context: Context, lane: int) -> None:
        self.context = context
        self._lane = lane

    def all_reduce_async(self, values: Sequence[float], op: str) -> AsyncResult:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        work = self.context.run("all_reduce", tensor, op=op, lane=self._lane, async_op=True)
        return AsyncResult(tensor, work)

    def all_reduce(self, values: Sequence[float], op: str) -> list[float]:
        return self.all_reduce_async(values, op).result()

    def broadcast(self, text: str, most_bytes: int) -> Callable[[], str]:
        """Starts to send rank 0's text. The result waits for it."""
        message = bytearray(text.encode().ljust(most_bytes))
        tensor = torch.frombuffer(message, dtype=torch.uint8)
        work = self.context.run("broadcast", tensor, lane=self._lane, async_op=True)

        def result() -> str:
            work.wait()
            return message.decode().rstrip()

        return result
