"""What the Trainer and Fabric both do with a loader that the user hands them."""

from typing import TYPE_CHECKING

from lightning_lockstep.context import ParallelContext

if TYPE_CHECKING:
    from lightning_lockstep.strategies.base import BaseStrategy


def keeps_order(strategy: "BaseStrategy", context: ParallelContext) -> bool:
    """Whether we split the loaders. A subclass may ask for other shares of the data, and then gets Lightning's."""
    batch = context.dims.batch
    is_usual = strategy.distributed_sampler_kwargs == {"num_replicas": batch.size, "rank": batch.rank}
    return context.safeguards.keep_order and is_usual


def seed_workers_by_batch(strategy: "BaseStrategy", context: ParallelContext, loader: object) -> None:
    """Give the loader's workers the same seeds on all ranks of a layer. Lightning would go by the world's rank."""
    if strategy._run.draws is not None:
        strategy._run.draws.note_loader(loader)
    if context.dims.layer.size == 1:
        return
    home = "fabric" if strategy.namespace.is_fabric else "trainer.connectors.data_connector"
    strategy.namespace.find(f"{home}:_auto_add_worker_init_fn")(loader, context.dims.batch.rank)
