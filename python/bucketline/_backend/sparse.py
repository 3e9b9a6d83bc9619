"""Sums sparse tensors, such as the gradients of an embedding."""

import torch

from bucketline._comm.context import Context
from bucketline._errors import MismatchError

_MOST_DIMENSIONS = 14


def all_reduce(context: Context, tensor: torch.Tensor) -> None:
    """Blocks, since what a rank receives depends on how many entries the others have."""
    own = tensor.detach().coalesce()
    counts = _count_entries(context, own)
    indices = _gather_rows(context, own.indices().T, counts)
    values = _gather_rows(context, own.values(), counts)
    # Every rank adds the same entries in the same order, and so gets the same bits.
    total = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())


def _count_entries(context: Context, own: torch.Tensor) -> list[int]:
    if own.dim() > _MOST_DIMENSIONS:
        raise ValueError(f"a sparse tensor may have {_MOST_DIMENSIONS} dimensions; got {own.dim()}")
    padding = [-1] * (_MOST_DIMENSIONS - own.dim())
    header = torch.tensor([len(own.values()), own.sparse_dim(), *own.shape, *padding], device="cpu")
    headers = header.new_empty(context.world_size, len(header))
    context.run("all_gather", headers, header)
    rows = headers.tolist()
    if any(row[1:] != rows[0][1:] for row in rows):
        shapes = ", ".join(
            f"{[size for size in shape if size >= 0]} with {sparse} sparse"
            for _, sparse, *shape in rows
        )
        raise MismatchError(f"the ranks' sparse tensors differ in their dimensions: {shapes}")
    return [row[0] for row in rows]


def _gather_rows(context: Context, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
    padded = rows.new_zeros(context.world_size, max(counts), *rows.shape[1:])
    padded[context.rank, : len(rows)] = rows
    context.run("all_gather", padded, padded[context.rank])
    return torch.cat([share[:count] for share, count in zip(padded, counts, strict=True)])
