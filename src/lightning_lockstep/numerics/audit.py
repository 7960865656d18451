"""Looks, in the first steps, for buffers that the data change differently on each rank."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.numerics.drift import numbered
from lightning_lockstep.replication.wrapper import ReplicatedModule

_BUFFERS = (
    "the buffer {} changes differently on each rank, and only rank 0's values survive. All-reduce what you add to it."
)
_BATCH_NORM = (
    "the BatchNorm layer {} takes its statistics from each rank's samples alone, because its forward pass does not "
    "look up torch.nn.functional.batch_norm. Let it call that."
)
_TEXTS = {"buffers": _BUFFERS, "batchnorm": _BATCH_NORM}


class _Watched(NamedTuple):
    finding: str
    name: str


class _State(NamedTuple):
    """The ranks' `values` should be equal if their `conditions` are."""

    conditions: object
    values: bytes


def audit_buffers(context: ParallelContext, models: Mapping[int, Parallel]) -> None:
    """Give a notice if one differs that should not. Every rank calls it."""
    if not (context.safeguards.audit and context.dims.model.size > 1):
        return
    mine = dict(state for number, model in models.items() for state in _states(model, numbered("model", number)))
    everyones = context.control.try_sync("the audit", mine)
    if everyones is None:
        return
    for watched in mine:
        states = {theirs.get(watched, _State(None, b"")) for theirs in everyones}
        if len(states) > 1 and len({state.conditions for state in states}) == 1:
            context.notice(watched.finding, _TEXTS[watched.finding].format(watched.name))


def _states(model: Parallel, suffix: str) -> Iterator[tuple[_Watched, _State]]:
    safeguards = model.context.safeguards
    module = model.module if isinstance(model, ReplicatedModule) else model.root
    norms = {name: layer for name, layer in module.named_modules() if isinstance(layer, torch_compat.BatchNorm)}
    for name, layer in norms.items():
        tracked = [each for each in (layer.num_batches_tracked, layer.running_mean) if each is not None]
        is_shared = safeguards.sync_batchnorm and layer.training and getattr(layer, "process_group", None) is None
        if is_shared and len(tracked) == 2 and not any(map(nn.parameter.is_lazy, tracked)):
            # Where the numbers of batches differ, a rank has run the layer alone.
            yield _Watched("batchnorm", name + suffix), _State(*checksums(tracked))

    if not safeguards.sync_buffers or (isinstance(model, ReplicatedModule) and not model.broadcast_buffers):
        return
    ignored = torch_compat.ignored_by_ddp(module)
    buffers = {
        name: buffer
        for name, buffer in torch_compat.persistent_buffers(module)
        if name not in ignored and name.rpartition(".")[0] not in norms
    }
    for (name, buffer), checksum in zip(buffers.items(), checksums(buffers.values()), strict=True):
        # One that has grown on some rank stays each rank's own.
        yield _Watched("buffers", name + suffix), _State(buffer.shape, checksum)
