import random

import pytest

from bucketline._hook.record.common_clock import CommonClock


@pytest.mark.parametrize("drift", [0, 1e-4])
def test_hosts_with_other_clocks_find_rank_0s(drift):
    draw, clocks = random.Random(0), [CommonClock(rank) for rank in range(3)]

    def local(rank, moment):
        return moment * (1 + rank * drift) + [1000, 5, 9e5][rank]

    for message in range(200):
        starts = [message + draw.uniform(0, 1e-3) * bool(message) for _ in clocks]
        ends = [max(starts) + draw.uniform(1e-4, 1e-3) for _ in clocks]
        stamp = list(map(max, *(each.stamp() for each in clocks)))
        for rank, each in enumerate(clocks):
            each.observe(stamp, (local(rank, starts[rank]), local(rank, ends[rank])))
            if message:
                offset, error = each.offset()
                assert error < 2e-3
                assert abs(local(rank, message) + offset - message) <= error + 1e-9 + 16 * drift
