"""Sums sparse tensors, such as the gradients of an embedding."""

from collections.abc import Callable

import torch

from bucketline._errors import MismatchError

AllGather = Callable[[torch.Tensor, torch.Tensor], object]
_MOST_DIMENSIONS = 14


def all_reduce(tensor: torch.Tensor, ranks: int, all_gather: AllGather) -> None:
    """Blocks, since what a rank receives depends on how many entries the others have."""
    own = tensor.detach().coalesce()
    counts = _count_entries(own, ranks, all_gather)
    indices = _gather_rows(own.indices().T, counts, all_gather)
    values = _gather_rows(own.values(), counts, all_gather)
    # Every rank adds the same entries in the same order, and so gets the same bits.
    total = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=False)
    with torch.no_grad():
        tensor.copy_(total.coalesce())


def _count_entries(own: torch.Tensor, ranks: int, all_gather: AllGather) -> list[int]:
    if own.dim() > _MOST_DIMENSIONS:
        raise ValueError(f"a sparse tensor may have {_MOST_DIMENSIONS} dimensions; got {own.dim()}")
    padding = [-1] * (_MOST_DIMENSIONS - own.dim())
    header = torch.tensor([len(own.values()), own.sparse_dim(), *own.shape, *padding], device="cpu")
    all_gather(headers := header.new_empty(ranks, len(header)), header)
    rows = headers.tolist()
    if any(row[1:] != rows[0][1:] for row in rows):
        shapes = ", ".join(
            f"{[size for size in shape if size >= 0]} with {sparse} sparse"
            for _, sparse, *shape in rows
        )
        raise MismatchError(f"the ranks' sparse tensors differ in their dimensions: {shapes}")
    return [row[0] for row in rows]


def _gather_rows(rows: torch.Tensor, counts: list[int], all_gather: AllGather) -> torch.Tensor:
    own = rows.new_zeros(max(counts), *rows.shape[1:])
    own[: len(rows)] = rows
    all_gather(padded := own.new_empty(len(counts), *own.shape), own)
    return torch.cat([share[:count] for share, count in zip(padded, counts, strict=True)])
