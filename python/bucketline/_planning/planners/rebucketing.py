"""The same step in the buckets that DDP would make under another cap."""

import dataclasses
from collections.abc import Iterator

from bucketline._planning.model.costs import Costs
from bucketline._planning.model.network import Network
from bucketline._planning.model.workload import Bucket, Workload
from bucketline._planning.planners.problem import Problem
from bucketline._planning.planners.rules import fixed_size

# Those worth suggesting. The last is the one that `bucketline.wrap` uses.
FINER_CAPS_MB = (16, 4, 1, 0.25)


def rebucketed(workload: Workload, cap: int) -> Workload:
    """A parameter whose own time was not measured takes a part of its bucket's, by its bytes."""
    apart = tuple(sorted(_by_parameter(workload), key=lambda bucket: bucket.ready))
    fine = dataclasses.replace(workload, buckets=apart, forward_by_bucket=())
    buckets = []
    for group in fixed_size(Problem(fine, Costs(Network(1)), lanes=1, staleness=0), cap):
        members = [apart[index] for index in group.buckets]
        needs = [each.needed for each in members if each.needed is not None]
        needed = min(needs) if len(needs) == len(members) else None
        parameters = tuple(each.parameters[0] for each in members)
        buckets.append(Bucket(parameters, group.dtype, group.ready, needed))
    return dataclasses.replace(fine, buckets=tuple(buckets))


def _by_parameter(workload: Workload) -> Iterator[Bucket]:
    starts: dict[str, float] = {}
    for bucket in workload.buckets:
        per_byte = (bucket.ready - starts.get(bucket.dtype, 0.0)) / max(bucket.bytes, 1)
        starts[bucket.dtype], to_come = bucket.ready, bucket.bytes
        for parameter in bucket.parameters:
            to_come -= parameter.bytes
            early = to_come * per_byte if parameter.early is None else parameter.early
            # The pass must stay as long as it was.
            moment = max(0.0, bucket.ready - early) if to_come else bucket.ready
            yield dataclasses.replace(bucket, parameters=(parameter,), ready=moment)
