"""The failures that a collective can raise."""

from collections.abc import Iterable


class Error(RuntimeError):
    """A failure of the job. `ranks` holds the ranks at fault, as the communicator numbers them."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)


class PeerError(Error):
    """A rank died, left early, was interrupted or cannot be reached."""


class MismatchError(Error):
    """The ranks disagree on a call or on their options."""


class CollectiveTimeout(Error):
    """Nothing moved for as long as the timeout."""


# Tracebacks and pickles then give the public name.
for _kind in (Error, PeerError, MismatchError, CollectiveTimeout):
    _kind.__module__ = "bucketline"
