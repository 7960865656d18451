"""Looks, in the first steps, for buffers that the data change differently on each rank."""

from collections.abc import Sequence

from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.numerics.drift import numbered
from lightning_lockstep.replication.wrapper import ReplicatedModule

_BUFFERS = (
    "the buffer {} changes differently on each rank, and only rank 0's values survive. All-reduce what you add to it."
)


def audit_buffers(context: ParallelContext, models: Sequence[Parallel]) -> None:
    """Give the notice if one that will be overwritten with rank 0's differs. Every rank calls it."""
    if not (context.safeguards.audit and context.safeguards.sync_buffers and context.dims.batch.size > 1):
        return
    buffers = _shared_buffers(models)
    everyones = context.control.try_sync("the audit", dict(zip(buffers, checksums(buffers.values()), strict=True)))
    for name in buffers if everyones else ():
        if len({theirs.get(name) for theirs in everyones or ()}) > 1:
            context.notice("buffers", _BUFFERS.format(name))
            return


def _shared_buffers(models: Sequence[Parallel]) -> dict[str, Tensor]:
    buffers = {}
    for number, model in enumerate(models):
        if isinstance(model, ReplicatedModule) and not model.broadcast_buffers:
            continue
        module = model.module if isinstance(model, ReplicatedModule) else model.root
        norms = {name for name, layer in module.named_modules() if isinstance(layer, torch_compat.BatchNorm)}
        ignored = torch_compat.ignored_by_ddp(module)
        for name, buffer in torch_compat.persistent_buffers(module):
            layer_name, _, _ = name.rpartition(".")
            if name not in ignored and layer_name not in norms:
                buffers[name + numbered("model", number)] = buffer
    return buffers
