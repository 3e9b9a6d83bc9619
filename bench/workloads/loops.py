"""Training loops as programs write them, around a small model whose blocks also sleep."""

import io
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

WIDTH, BLOCKS, SECONDS_A_BLOCK = 256, 12, 0.009  # a third forward, and two thirds backward
BYTES = BLOCKS * (WIDTH + 1) * WIDTH * 4

USUAL, COMPILED, RESUMED = "The usual loop", "Blocks compiled one by one", "After a resume"
BY_HAND, TWO_MODULES, EMA = "Filtering and clearing by hand", "Two DDP modules", "With an EMA"
LOOPS = (USUAL, COMPILED, RESUMED, BY_HAND, TWO_MODULES, EMA)


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: torch.Tensor) -> torch.Tensor:
        time.sleep(SECONDS_A_BLOCK / 3)
        return x.clone()

    @staticmethod
    def backward(_: Any, gradient: torch.Tensor) -> torch.Tensor:
        time.sleep(SECONDS_A_BLOCK * 2 / 3)
        return gradient


class _Blocks(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self:
            x = _Sleep.apply(block(x))
        return x


class _Block(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).tanh()


def stepper(loop: str, wrap: Callable[[nn.Module], nn.Module]) -> Callable[[], float]:
    """Returns a function that trains for one step, and tells how long that took."""
    torch.manual_seed(0)
    blocks = [_Block(WIDTH, WIDTH) for _ in range(BLOCKS)]
    for block in blocks if loop == COMPILED else ():
        block.compile(backend="aot_eager")
    parts = [blocks[: BLOCKS // 2], blocks[BLOCKS // 2 :]] if loop == TWO_MODULES else [blocks]
    plain = nn.ModuleList(blocks)
    ema = AveragedModel(plain, multi_avg_fn=get_ema_multi_avg_fn())  # type: ignore[no-untyped-call]
    model = nn.Sequential(*(wrap(_Blocks(*part)) for part in parts))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    checkpoint: list[Any] = []  # stays in this variable

    def step() -> float:
        if loop == RESUMED and optimizer.state and not checkpoint:
            torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
            checkpoint.extend(torch.load(io.BytesIO(file.getvalue())))
            model.load_state_dict(checkpoint[0])
            optimizer.load_state_dict(checkpoint[1])
        start = time.perf_counter()
        loss = model(torch.randn(2, WIDTH, requires_grad=True)).square().mean()
        if loop == EMA:
            ema.update_parameters(plain)
        loss.backward()
        clipped = [each for each in model.parameters() if loop != BY_HAND or each.grad is not None]
        nn.utils.clip_grad_norm_(clipped, 1.0)
        optimizer.step()
        if loop == BY_HAND:
            for each in model.parameters():
                each.grad = None
        else:
            optimizer.zero_grad()
        return time.perf_counter() - start

    return step
