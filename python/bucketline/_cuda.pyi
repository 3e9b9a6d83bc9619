from collections.abc import Callable, Sequence

ARCHITECTURES: str
CUDA_VERSION: tuple[int, int]

def driver_version() -> tuple[int, int]: ...
def nccl_version(nccl_path: str, /) -> tuple[int, int, int]: ...
def open_path(
    *,
    host: object,
    rank: int,
    hosts: Sequence[int],
    lanes: int,
    timeout: float,
    device: int,
    transport: str,
    over_tcp: bool,
    tries_device_slots: bool,
    nccl_path: str,
    nccl_host: str,
    orders_launches: bool,
    exchange: Callable[[str], list[str]],
    listener: Callable[[str, bool, str], None],
    warn: Callable[[str], None],
) -> object: ...
