"""Puts our shares of the data in the place of Lightning's samplers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.fingerprint import fingerprint
from lightning_lockstep.data.order import share_of
from lightning_lockstep.data.splitting import split_loader
from lightning_lockstep.numerics.audit import Audit
from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.trainer.safeguard import Safeguard


def splits_plainly(strategy: Any) -> bool:
    """A subclass may ask for other shares, and then gets Lightning's."""
    usual = {"num_replicas": strategy.world_size, "rank": strategy.global_rank}
    return bool(strategy.distributed_sampler_kwargs == usual)


def split_fabrics_loaders(
    fabric: Any, context: ParallelContext, audit: Audit, patches: Patches, on_loader: Callable[[Any], None]
) -> None:
    def setup(stock: Callable[..., Any], loader: Any, use_distributed_sampler: bool, move_to_device: bool) -> Any:
        on_loader(loader)
        strategy = fabric.strategy
        is_ours_to_split = use_distributed_sampler and fabric._requires_distributed_sampler(loader)
        _show_data(audit, loader, is_ours_to_split)
        if is_ours_to_split and context.safeguards.keep_order and splits_plainly(strategy):
            with_sampler = partial(strategy.namespace.find("utilities.data:_update_dataloader"), loader)
            sampler = partial(fabric._get_distributed_sampler, loader, **strategy.distributed_sampler_kwargs)
            if (split := split_loader(loader, context, with_sampler, sampler)) is not None:
                loader, use_distributed_sampler = split, False
        return stock(loader, use_distributed_sampler, move_to_device)

    patches.wrap(fabric, "_setup_dataloader", setup)


def _show_data(audit: Audit, loader: Any, will_be_split: bool) -> None:
    sampler = getattr(loader, "sampler", None)
    if audit.is_on and (will_be_split or (isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1)):
        audit.note_data(fingerprint(loader.dataset, sampler))


class Samplers(Safeguard):
    def __init__(self, trainer: Any, context: ParallelContext, audit: Audit) -> None:
        super().__init__(trainer, context)
        self._has_drawn_orders = False
        self.wrap(trainer._data_connector, "_resolve_sampler", self._resolve)
        if context.safeguards.keep_order and splits_plainly(trainer.strategy):
            self.wrap(trainer._data_connector, "_prepare_dataloader", self._prepare)
            self.wrap(trainer.fit_loop.epoch_loop, "on_run_start", self._start_epoch)
            for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
                self.wrap(loop, "on_run_start", self._start_evaluation)
        self.wrap(trainer._data_connector, "_prepare_dataloader", self._show, audit)

    def _show(self, audit: Audit, prepare: Callable[..., Any], loader: Any, shuffle: bool, mode: Any) -> Any:
        if isinstance(loader, DataLoader):
            _show_data(audit, loader, self.trainer._data_connector._requires_distributed_sampler(loader))
        return prepare(loader, shuffle=shuffle, mode=mode)

    def _prepare(self, prepare: Callable[..., Any], loader: Any, shuffle: bool, mode: Any) -> Any:
        connector, find = self.trainer._data_connector, self.trainer.strategy.namespace.find
        if mode == "predict" or not (
            isinstance(loader, DataLoader) and connector._requires_distributed_sampler(loader)
        ):
            return prepare(loader, shuffle=shuffle, mode=mode)
        with_sampler = partial(find("utilities.data:_update_dataloader"), loader, mode=mode)
        make = find("trainer.connectors.data_connector:_get_distributed_sampler")
        stock = partial(make, loader, shuffle, self.trainer.overfit_batches, **self.trainer.distributed_sampler_kwargs)
        if (split := split_loader(loader, self.context, with_sampler, stock, self._fewest_batches(mode))) is None:
            return prepare(loader, shuffle=shuffle, mode=mode)
        self._has_drawn_orders |= share_of(split) is not None
        return split

    def _fewest_batches(self, mode: Any) -> int:
        """With fewer, Lightning would refuse the Trainer's arguments."""
        limit = getattr(self.trainer, f"limit_{mode.dataloader_prefix}_batches")
        interval = getattr(self.trainer, "val_check_interval", None) if mode == "train" else None  # none for a time
        needed = interval if isinstance(interval, int) and self.trainer.check_val_every_n_epoch is not None else 1
        return max(1, math.ceil(needed / limit) if isinstance(limit, float) and limit else needed)

    def _start_epoch(self, start: Callable[[Any], None], fetcher: Any) -> None:
        self._after_hooks()
        start(fetcher)

    def _start_evaluation(self, start: Callable[[], None]) -> None:
        start()
        self._after_hooks()

    def _after_hooks(self) -> None:
        """One of them may have looked into a loader on rank 0 alone. See Note [One order]."""
        if self._has_drawn_orders:
            self.context.control.sync("starting a pass over the data")

    def _resolve(self, resolve: Callable[..., Any], dataloader: Any, shuffle: bool, mode: Any = None) -> Any:
        safeguards, shares = self.context.safeguards, self.trainer.distributed_sampler_kwargs
        if mode in (None, "train") and safeguards.keep_order:  # Lightning shuffles every training set
            shuffle &= not isinstance(dataloader.sampler, SequentialSampler)
        if not (mode == "predict" and safeguards.match_calls):
            return resolve(dataloader, shuffle=shuffle, mode=mode)
        with Patches() as patches:
            # Built for one rank, the sampler does not refuse an empty share.
            patches.set(self.trainer._data_connector, "trainer", _OneRank(self.trainer))
            sampler = resolve(dataloader, shuffle=shuffle, mode=mode)
        if sampler is not dataloader.sampler and isinstance(sampler, DistributedSampler):
            sampler.num_replicas, sampler.rank = shares["num_replicas"], shares["rank"]
            sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
        return sampler


class _OneRank:
    """The Trainer, as far as samplers are concerned."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self.distributed_sampler_kwargs = trainer, {"num_replicas": 1, "rank": 0}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)
