"""What each way of training would need in memory and traffic, worked out from a model's shapes alone."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from lightning_lockstep.sharding.setup.mesh import mesh_shape
from lightning_lockstep.sharding.setup.options import ShardingOptions
from lightning_lockstep.sharding.setup.plan import Plan, plan_units
from lightning_lockstep.sharding.setup.policies import Policy
from lightning_lockstep.sharding.setup.precision import AUTOCAST_DTYPES, Precision


@dataclass(frozen=True)
class Needs:
    """Bytes for one rank. Activations are not included.

    `state` is its weights, gradients and optimizer state; `peak` adds gathered units and communication buffers; `sent`
    is what it sends in one step.
    """

    state: int
    peak: int
    sent: int


class Estimate(dict[str, Needs]):
    """By "DDP" or sharding strategy. It prints as a table."""

    def __str__(self) -> str:
        rows = [f"{'MiB a rank':16}{'state':>12}{'peak':>12}{'sent a step':>14}"]
        for name, needs in self.items():
            rows.append(f"{name:16}{needs.state / 2**20:12,.1f}{needs.peak / 2**20:12,.1f}{needs.sent / 2**20:14,.1f}")
        return "\n".join(rows)


def estimate(
    module: nn.Module,
    world_size: int,
    *,
    ranks_per_node: int | None = None,
    optimizer_states: int = 2,
    precision: str | None = None,
    auto_wrap_policy: Policy | None = None,
) -> Estimate:
    """Estimate what an unsharded module, best built on the meta device, would need. It takes no process group.

    Args:
        ranks_per_node: Adds HYBRID_SHARD, sharded within each node.
        optimizer_states: The values that the optimizer keeps for each weight: 2 for Adam, 1 for SGD with momentum.
        precision: "bf16-mixed" or "16-mixed". For a "-true" precision, convert the module first.
    """
    if world_size < 1 or optimizer_states < 0 or (ranks_per_node is not None and ranks_per_node < 1):
        raise ValueError("world_size and ranks_per_node must be at least 1, and optimizer_states at least 0.")
    if precision not in (None, *AUTOCAST_DTYPES):
        raise ValueError(f"precision={precision!r} is unknown. Pass 'bf16-mixed' or '16-mixed', or convert the module.")
    dtypes = Precision.resolve(None, AUTOCAST_DTYPES.get(precision))
    plan = plan_units(module, ShardingOptions(auto_wrap_policy=auto_wrap_policy), dtypes)
    result = Estimate(DDP=_replicated(module.parameters(), world_size, optimizer_states))
    for mode in ("FULL_SHARD", "SHARD_GRAD_OP", *(["HYBRID_SHARD"] if ranks_per_node else []), "NO_SHARD"):
        options = ShardingOptions(mode)
        shape = mesh_shape(options, world_size, ranks_per_node or world_size)
        result[mode] = _sharded(module, plan, options, shape, dtypes.inner.param_dtype, optimizer_states)
    return result


def _replicated(parameters: Iterable[nn.Parameter], ranks: int, optimizer_states: int) -> Needs:
    sizes = [(parameter.nbytes, parameter.requires_grad) for parameter in parameters]
    trainable = sum(size for size, trains in sizes if trains)
    state = sum(size for size, _ in sizes) + (1 + optimizer_states) * trainable
    return Needs(state, state, 2 * trainable * (ranks - 1) // ranks)


def _sharded(
    root: nn.Module,
    plan: Plan,
    options: ShardingOptions,
    shape: tuple[int, int],
    gather_dtype: torch.dtype | None,
    optimizer_states: int,
) -> Needs:
    replicas, shards = shape
    whole = _replicated(plan.whole, replicas * shards, optimizer_states)
    state, sent, kept, busiest = whole.state, whole.sent, 0, 0
    for unit, parameters in plan.units.items():
        values = {p: -(-len(p) // shards) * p.shape[1:].numel() for p in parameters}
        gathered = sum(count * (gather_dtype or p.dtype).itemsize for p, count in values.items())
        reduced = sum(count * p.itemsize for p, count in values.items() if p.requires_grad)
        stays = unit is root or not options.reshards_after_forward
        state += sum(count * p.itemsize for p, count in values.items()) + (1 + optimizer_states) * reduced
        sent += (shards - 1) * (gathered * (1 if stays else 2) + reduced) + 2 * reduced * (replicas - 1) // replicas
        kept += shards * gathered * stays
        # In a unit's backward pass: its weights, the next unit's as they arrive, its gradients and their packed copy.
        busiest = max(busiest, shards * (gathered * (1 if stays else 2) + 2 * reduced))
    return Needs(state, state + kept + busiest, sent)
