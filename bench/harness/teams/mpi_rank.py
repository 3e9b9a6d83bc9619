"""One rank of an MPI's team."""

import sys

import numpy as np
from mpi4py import MPI

from bench.harness.teams.serving import Arena, Case, Trial, serve


def main() -> None:
    world, arena = MPI.COMM_WORLD, Arena()
    all_reduce, in_place = world.Allreduce, MPI.IN_PLACE

    def prepare(case: Case) -> Trial:
        values = arena.take(case["bytes"]).view(np.float32)

        def is_right() -> bool:
            values[:] = world.rank + 1
            all_reduce(in_place, values)
            return bool((values == world.size * (world.size + 1) / 2).all())

        return Trial(lambda: all_reduce(in_place, values), world.Barrier, is_right)

    serve(sys.argv[1], world.rank, prepare)


if __name__ == "__main__":
    main()
