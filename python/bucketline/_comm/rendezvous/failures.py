"""Carries the exception that ended one rank's set-up to the other ranks."""

import json

from bucketline._errors import CollectiveTimeout, Error, MismatchError, PeerError

_KINDS = {kind.__name__: kind for kind in (CollectiveTimeout, MismatchError, PeerError)}


def encode_failure(error: BaseException, rank: int) -> str:
    """One that names no rank becomes the fault of the `rank` that raised it."""
    if not (isinstance(error, Error) and error.ranks):
        cause = str(error) or type(error).__name__
        error = PeerError(f"rank {rank} failed in set-up: {cause}", [rank])
    return json.dumps([type(error).__name__, str(error), error.ranks])


def decode_failure(text: str | bytes) -> Error:
    kind, message, ranks = json.loads(text)
    return _KINDS.get(kind, Error)(message, ranks)
