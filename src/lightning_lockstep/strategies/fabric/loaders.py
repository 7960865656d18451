"""Puts our shares of the data in the place of Fabric's samplers."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from lightning_lockstep.data.same_data import Likeness
from lightning_lockstep.data.splitting import split_loader
from lightning_lockstep.patches import SharedPatch
from lightning_lockstep.strategies.base import BaseStrategy
from lightning_lockstep.strategies.contract import Namespace
from lightning_lockstep.strategies.fabric.last_batches import LoopsOfFabric
from lightning_lockstep.strategies.loaders import Use, keeps_order, seed_workers_by_batch, share_out
from lightning_lockstep.strategies.run import Run

if TYPE_CHECKING:
    from lightning.fabric import Fabric


_loops_of_runs: dict[Run, LoopsOfFabric] = {}


class SplitsLoaders(BaseStrategy):
    def _note_loader(self, loader: DataLoader[Any]) -> None:
        """See a loader before it is split."""

    def _live_models(self) -> list[Any]:
        raise NotImplementedError

    def _loops(self) -> LoopsOfFabric:
        """It is made for a run's first loader that needs it."""
        run = self._run
        if run not in _loops_of_runs:
            _loops_of_runs[run] = LoopsOfFabric(self, run, self._live_models)
            run.patches.callback(_loops_of_runs.pop, run)
        return _loops_of_runs[run]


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
    strategy._note_loader(dataloader)
    split = None
    if use_distributed_sampler and fabric._requires_distributed_sampler(dataloader):
        split = functools.partial(_split, fabric, strategy, dataloader)
    loader = share_out(dataloader, strategy, Use.UNKNOWN, split, use_distributed_sampler)
    if run.context.dims.batch.size > 1 and Use.UNKNOWN.is_exact(run.context):
        loader = strategy._loops().loader_for(loader)
    seed_workers_by_batch(strategy, run.context, loader)
    return stock(fabric, loader, False, move_to_device)


def _split(fabric: "Fabric", strategy: SplitsLoaders, loader: DataLoader[Any], likeness: Likeness) -> DataLoader[Any]:
    """Our split where that is possible, and otherwise Lightning's."""
    context = strategy._run.context
    with_sampler = functools.partial(strategy.namespace.find("utilities.data:_update_dataloader"), loader)
    sampler = functools.partial(fabric._get_distributed_sampler, loader, **strategy.distributed_sampler_kwargs)
    split = split_loader(loader, context, with_sampler, sampler, likeness) if keeps_order(strategy, context) else None
    return with_sampler(sampler()) if split is None else split
