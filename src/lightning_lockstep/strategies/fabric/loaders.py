"""Puts our shares of the data in the place of Fabric's samplers."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from lightning_lockstep.data.splitting import split_loader
from lightning_lockstep.patches import SharedPatch
from lightning_lockstep.strategies.base import BaseStrategy
from lightning_lockstep.strategies.contract import Namespace
from lightning_lockstep.strategies.loaders import keeps_order, seed_workers_by_batch

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class SplitsLoaders(BaseStrategy):
    def _note_loader(self, loader: DataLoader[Any]) -> None:
        """See a loader before it is split."""


def splitting_loaders(namespace: Namespace) -> AbstractContextManager[None]:
    """Inside, a Fabric with a strategy of ours splits its loaders in our way.

    The class is patched, because a strategy is not told which Fabric it serves, and gets a loader only when Fabric has
    replaced its sampler.
    """
    return _patch_of(namespace).in_use()


@functools.cache
def _patch_of(namespace: Namespace) -> SharedPatch:
    return SharedPatch(namespace.find("fabric:Fabric"), "_setup_dataloader", _set_up_loader)


def _set_up_loader(
    stock: Callable[..., DataLoader[Any]],
    fabric: "Fabric",
    dataloader: DataLoader[Any],
    use_distributed_sampler: bool = True,
    move_to_device: bool = True,
) -> DataLoader[Any]:
    strategy = fabric.strategy
    if not isinstance(strategy, SplitsLoaders) or strategy._run.numerics is None:
        return stock(fabric, dataloader, use_distributed_sampler, move_to_device)
    run = strategy._run
    assert run.numerics is not None
    strategy._note_loader(dataloader)
    needs_splitting = use_distributed_sampler and fabric._requires_distributed_sampler(dataloader)
    if needs_splitting and keeps_order(strategy, run.context):
        with_sampler = functools.partial(strategy.namespace.find("utilities.data:_update_dataloader"), dataloader)
        sampler = functools.partial(fabric._get_distributed_sampler, dataloader, **strategy.distributed_sampler_kwargs)
        split = split_loader(dataloader, run.context, with_sampler, sampler)
        if split is not None:
            dataloader = split
            use_distributed_sampler = False
    seed_workers_by_batch(strategy, run.context, dataloader)
    return stock(fabric, dataloader, use_distributed_sampler, move_to_device)
