"""A step of several batches, of which only the last one's backward pass sends."""

from dataclasses import replace

from bucketline._planning.model.lossless import PackedShare
from bucketline._planning.model.workload import NUMBER_BYTES, Bucket, Parameter, Workload


def accumulated(workload: Workload, batches: int) -> Workload:
    """If it accumulates already, only its time changes: its packed bytes are those of sums."""
    buckets = workload.buckets
    if not workload.accumulation:
        buckets = tuple(_summed(bucket, batches) for bucket in buckets)
    accumulation = (batches - 1) * (workload.forward + workload.backward)
    return replace(workload, buckets=buckets, accumulation=accumulation)


def _summed(bucket: Bucket, batches: int) -> Bucket:
    def summed(parameter: Parameter) -> Parameter:
        if parameter.packed is None:
            return parameter
        share = PackedShare(parameter.packed_share, 8 * NUMBER_BYTES[bucket.dtype])
        return replace(parameter, packed=round(parameter.bytes * share.of_sum(batches)))

    return replace(bucket, parameters=tuple(map(summed, bucket.parameters)))
