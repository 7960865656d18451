"""Stops a run in which the ranks that share the work on a batch have different batches, or different losses."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lightning_lockstep.comm import LockstepError, name_ranks
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics.alarms import Alarms
from lightning_lockstep.numerics.terms import as_tensor
from lightning_lockstep.trees import search

_MOST_FLOATS = 2**16
# Floats that a device has computed may differ by rounding.
_TOLERANCE = 1e-2
# A gradient has the rounding of the whole model in it.
_TOLERANCE_OF_GRADIENTS = 1e-1
_OTHER_LOSSES = (
    "With tensor_parallel_size, {ranks} must compute the same loss, but their gradients differ. Either their labels or "
    "loss terms depend on the rank, or their dropout masks differ because only one has drawn random numbers in the "
    "step. Do the same on all of them, or put what one rank draws inside torch.random.fork_rng()."
)
_OTHER_BATCHES = (
    "With {options}, {ranks} share the work on one batch, but they have different batches. Split "
    "the data by the rank and num_replicas in strategy.distributed_sampler_kwargs, and not by global_rank and "
    "world_size. Seed any random generator of your own by that rank too."
)


def fingerprint(batch: object, device: torch.device, shape: Sequence[int] = ()) -> Tensor:
    """Four numbers on `device`: checksums of the shapes, of the integers and of the floats, and the floats' norm.

    The host does not wait for the device.
    """
    found = search(batch, Tensor, depth=5, in_attributes=True)
    tensors = [each.detach() for each in found if type(each) is Tensor and _is_dense_and_real(each)]
    shapes = hash((*shape, *(tuple(tensor.shape) for tensor in tensors))) % 2**52
    total = as_tensor([[shapes, 0, 0, 0]], device)[0]
    for tensor in tensors:
        values = tensor.flatten()
        if tensor.is_floating_point():
            values = values[:: len(values) // _MOST_FLOATS + 1].float().nan_to_num(0, 0, 0)
            waves = torch.arange(len(values), device=values.device).float().cos()
            total[2:] += torch.stack([(values * waves).sum(), values.norm()]).to(device, non_blocking=True)
        else:
            places = torch.arange(1, len(values) + 1, device=values.device)
            total[1] += ((values.long() * places).sum() % 2**40).to(device, non_blocking=True)
    return total


def _is_dense_and_real(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex() or tensor.is_meta)


def _differ(table: Tensor, tolerance: float = _TOLERANCE) -> Tensor:
    """Whether the rows, which are the ranks' fingerprints, are of different batches."""
    spread = table.amax(0) - table.amin(0)
    return (spread[:2] > 0).any() | (spread[2:] > tolerance * table[:, 3].amax()).any()


def compare_in_training(context: ParallelContext, batch: object, shape: Sequence[int], alarms: Alarms) -> None:
    """Compare the batch and the `shape` of its hidden states, on the device. All ranks that share it call this."""
    ranks = context.dims.same_batch
    table = context.group(ranks).all_gather_counts(fingerprint(batch, context.device, shape))
    alarms.set(_differ(table), partial(_refuse, context, ranks.members))


def compare_gradients(context: ParallelContext, gradient: Tensor, drawn: int, alarms: Alarms) -> None:
    """Compare a gradient and a checksum between the ranks that split layers, on the device. All of them call this."""
    ranks = context.dims.layer
    table = context.group(ranks).all_gather_counts(fingerprint(gradient, context.device, [drawn]))
    alarms.set(_differ(table, _TOLERANCE_OF_GRADIENTS), partial(_refuse_losses, ranks.members))


def _refuse_losses(members: Sequence[int]) -> None:
    raise LockstepError(_OTHER_LOSSES.format(ranks=name_ranks(members)))


def compare_in_evaluation(context: ParallelContext, fingerprints: list[list[float]]) -> None:
    """Compare the fingerprints of some batches. It is a sync point, at which every rank raises."""
    everyones = context.control.sync("comparing the batches of an evaluation", fingerprints)
    for members in context.dims.same_batch.partition:
        theirs = [everyones[member] for member in members]
        tables = (torch.tensor(rows, dtype=torch.float64, device="cpu") for rows in zip(*theirs, strict=False))
        if len(set(map(len, theirs))) > 1 or any(map(_differ, tables)):
            _refuse(context, members)


def _refuse(context: ParallelContext, members: Sequence[int]) -> None:
    sizes = {"context_parallel_size": context.dims.tokens.size, "tensor_parallel_size": context.dims.layer.size}
    options = " and ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)
    raise LockstepError(_OTHER_BATCHES.format(options=options, ranks=name_ranks(members)))
