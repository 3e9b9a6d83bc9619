"""The algorithms and codecs of the native core, known without loading it.

`make catalogue` writes _catalogue.json from the C++, and a test keeps it current.
"""

from pathlib import Path
from typing import Literal

import msgspec


class Codec(msgspec.Struct, frozen=True):
    element_bytes: int
    scale_bytes: int  # for each cell
    rounding: float  # the most that encoding changes a value, over its cell's largest


class Form(msgspec.Struct, frozen=True):
    """One way in which an algorithm runs an all-reduce.

    The figures are those of `Traffic` in csrc/schedule/catalogue.h, at each of `rank_counts`, and
    are linear in between.
    """

    peers: Literal["neighbours", "doubling", "all"]  # doubling: 1, 2, 4... ranks away
    in_shares: bool  # whether a chunk is one rank's share, or the whole vector
    has_halves: bool  # it can run as a reduce-scatter now and an all-gather later
    hops: tuple[float, ...]
    messages: tuple[float, ...]
    chunks: tuple[float, ...]  # the volume
    relays: tuple[float, ...]


class Algorithm(msgspec.Struct, frozen=True):
    fixed_order: bool  # it adds every element in one order, wherever that lies
    forms: tuple[Form, ...]


class Catalogue(msgspec.Struct, frozen=True):
    collectives: tuple[str, ...]
    ops: tuple[str, ...]
    cell_elements: int
    codecs: dict[str, Codec]
    compressing_algorithm: str
    # It runs its forms within each host and between the hosts, and compresses too.
    hierarchical_algorithm: str
    rank_counts: tuple[int, ...]
    algorithms: dict[str, Algorithm]


CATALOGUE = msgspec.json.decode(Path(__file__).with_suffix(".json").read_bytes(), type=Catalogue)
