"""The hook for frameworks that build DDP themselves. Each module needs its framework installed."""
