"""Finds replicas that have drifted apart, which nothing in a step would show."""

import zlib
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_lockstep.comm import LockstepError
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.replication.state import checksums
from lightning_lockstep.sharding.model import ShardedModel

_RATE_CAUSES = (
    "A scheduler is stepped on a value that differs between the ranks, or on some ranks only. Average the value first, "
    "and step it on all."
)
_WEIGHT_CAUSES = (
    "Likely causes: weights or gradients are edited in place with this rank's data or random numbers, or on some ranks "
    "only; an optimizer draws random numbers or goes by this rank's loss; a step is skipped on some ranks."
)


def check_drift(context: ParallelContext, parts: Sequence[Parallel], optimizers: Iterable[Optimizer]) -> None:
    """Every rank calls it. It warns once a run."""
    parts = [part for part in parts if part.keeps_ranks_equal]
    if not (context.safeguards.check_drift and parts and context.world.size > 1):
        return
    rates = {
        f"learning rate of group {index} of {type(optimizer).__name__}{numbered('optimizer', number)}": float(
            group["lr"]
        )
        for number, optimizer in enumerate(optimizers)
        for index, group in enumerate(optimizer.param_groups)
        if isinstance(group.get("lr"), float | int | Tensor)
    }
    whole = _named(part.usage.whole for part in parts)
    hybrids = [part for part in parts if isinstance(part, ShardedModel) and part.mesh.shape[0] > 1]
    shards = {
        name: p for name, p in _named(part.usage.parameters for part in hybrids).items() if isinstance(p, DTensor)
    }
    # Each table is the same on all ranks with one key: shards only among the replicas that hold the same rows.
    tables = [(0, rates), (0, _sums(whole)), (hybrids[0].mesh.shards.get_local_rank() if hybrids else 0, _sums(shards))]
    digests = [(key, zlib.crc32(repr(table).encode())) for key, table in tables]
    everyones = context.control.meet("comparing the replicas", digests) or [digests]
    for kind, (_, table) in enumerate(tables):
        first_with: dict[int, int] = {}
        for rank, theirs in enumerate(everyones):
            if theirs[kind] != everyones[other := first_with.setdefault(theirs[kind][0], rank)][kind]:
                pair = context.world.channel.gather_objects(table if context.world.rank in (other, rank) else None)
                name = next((name for name, value in pair[other].items() if pair[rank].get(name) != value), "model")
                _report(context, f"the {name} differs between ranks {other} and {rank}", kind == 0)
                return


def numbered(kind: str, number: int) -> str:
    """Keeps equal names in several models apart."""
    return f" ({kind} {number + 1})" if number else ""


def _named(models: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name + numbered("model", number): p for number, own in enumerate(models) for name, p in own.items()}


def _sums(parameters: Mapping[str, Tensor]) -> dict[str, float]:
    return {f"parameter {name}": each for name, each in zip(parameters, checksums(parameters.values()), strict=True)}


def _report(context: ParallelContext, difference: str, is_rate: bool) -> None:
    message = f"THE RANKS TRAIN DIFFERENT MODELS: {difference}. {_RATE_CAUSES if is_rate else _WEIGHT_CAUSES}"
    if context.safeguards.raise_on_drift:
        raise LockstepError(message)
    options = "Safeguards(raise_on_drift=True) makes this an error, and check_drift=False silences it."
    context.warn_once("drift", f"{message} Checkpoints will hold rank 0's. {options}")
