"""Averages sparse gradients by gathering their entries. nccl has no all-reduce for sparse tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group


def sparse_zeros(parameter: Tensor, sparse_dims: int) -> Tensor:
    """Make a sparse gradient that has no entries."""
    indices = torch.empty(sparse_dims, 0, dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty(0, *parameter.shape[sparse_dims:])
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)


@torch.no_grad()
def average_sparse(gradient: Tensor, group: Group, entries: Sequence[int] | None = None) -> None:
    """Replace a sparse gradient by its mean.

    `entries` has each rank's number of them, for all ranks of the job. Without it, the host waits to be told.
    """
    if group.size == 1:
        return
    indices, values = torch_compat.sparse_entries(gradient)
    if entries is None:
        counts = group.all_gather_counts(indices.new_full((), len(values))).tolist()
    else:
        counts = [entries[rank] for rank in group.ranks]
    all_indices = _concatenated(indices.T, counts, group).T
    all_values = _concatenated(values / group.size, counts, group)
    mean = torch.sparse_coo_tensor(all_indices, all_values, gradient.shape, check_invariants=False)
    # Each further average would multiply the entries by the number of ranks. Merging them makes the host wait, so
    # that is left to the optimizer for as long as they are fewer than a dense gradient's.
    if len(all_values) > gradient.shape[: gradient.sparse_dim()].numel():
        mean = mean.coalesce()
    gradient.copy_(mean)


def _concatenated(rows: Tensor, counts: Sequence[int], group: Group) -> Tensor:
    """Return all ranks' rows, in rank order. `counts` says how many each rank has."""
    padded = rows.new_zeros(max(counts), *rows.shape[1:])
    padded[: len(rows)] = rows
    gathered = rows.new_empty(group.size, *padded.shape)
    group.all_gather(gathered, padded)
    return torch.cat([theirs[:count] for theirs, count in zip(gathered, counts, strict=True)])
