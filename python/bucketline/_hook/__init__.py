"""The comm hook for DistributedDataParallel. docs/training.md describes its use.

`state` and `wrapping` are the interface. `hook` connects and builds the parts. Of those, `receiver`
follows a backward pass bucket by bucket, `tuning` chooses its groups, `sender` sends them, and a
`delivery` hands the results back to DDP.
"""

from bucketline._hook.state import HookState, comm_hook
from bucketline._hook.wrapping import attach, state_of, wrap

__all__ = ["HookState", "attach", "comm_hook", "state_of", "wrap"]
