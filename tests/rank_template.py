"""What the fork server has loaded, so that a rank starts in milliseconds."""

import gc
import importlib

for name in ("torch", "torch._dynamo", "torch.testing", "pytest", "bucketline._hook"):
    importlib.import_module(name)
for name in ("fsdp", "checkpoint", "optim", "pipelining", "tensor.parallel", "tensor.debug"):
    importlib.import_module(f"torch.distributed.{name}")

# Or each rank's first full collection would walk, and so copy, all of the server's objects.
gc.freeze()
