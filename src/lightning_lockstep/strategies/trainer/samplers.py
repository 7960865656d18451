"""Puts our shares of the data in the place of the Trainer's samplers."""

import copy
import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.order import dealt_sampler_of
from lightning_lockstep.data.padding import Unpadded, share_of
from lightning_lockstep.data.proxy import LoaderProxy, unproxied
from lightning_lockstep.data.same_data import Likeness
from lightning_lockstep.data.splitting import split_loader
from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.base import BaseStrategy
from lightning_lockstep.strategies.loaders import Use, keeps_order, share_out

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer.states import RunningStage


class Samplers:
    def __init__(self, trainer: "Trainer", strategy: BaseStrategy, context: ParallelContext) -> None:
        self._trainer = trainer
        self._strategy = strategy
        self._context = context
        self._keeps_order = keeps_order(strategy, context)
        self._has_shared_passes = False

    def prepare(self, stock: Callable[..., Any], loader: object, shuffle: bool, mode: "RunningStage") -> object:
        """The loader with this rank's share of its samples."""
        use = {"train": Use.TRAINING, "predict": Use.PREDICTION}.get(mode.value, Use.EVALUATION)
        share = share_of(loader)
        if isinstance(share, Unpadded) and use is Use.PREDICTION:  # Lightning builds the batch sampler anew
            loader = copy.copy(loader)
            vars(loader)["batch_sampler"] = share.stock
        split = None
        if isinstance(loader, DataLoader) and (self._needs_splitting(loader) or use is Use.PREDICTION):
            split = partial(self._split, stock, unproxied(loader), shuffle, mode)
        may_split = self._trainer._accelerator_connector.use_distributed_sampler
        with warnings.catch_warnings():
            if use.is_exact(self._context):
                warnings.filterwarnings("ignore", message="Using `DistributedSampler` with the dataloaders")
            prepared = share_out(loader, self._strategy, use, split, may_split, self._fewest_batches(mode))
        self._has_shared_passes |= dealt_sampler_of(prepared) is not None or type(prepared) is LoaderProxy
        return prepared

    def _split(
        self,
        stock: Callable[..., Any],
        loader: DataLoader[Any],
        shuffle: bool,
        mode: "RunningStage",
        likeness: Likeness,
    ) -> Any:
        """Our split where that is possible, and otherwise Lightning's."""
        if self._keeps_order and mode != "predict":
            find = self._strategy.namespace.find
            with_sampler = partial(find("utilities.data:_update_dataloader"), loader, mode=mode)
            stock_sampler = partial(
                find("trainer.connectors.data_connector:_get_distributed_sampler"),
                loader,
                shuffle,
                self._trainer.overfit_batches,  # type: ignore[attr-defined]
                **self._strategy.distributed_sampler_kwargs,
            )
            split = split_loader(
                loader, self._context, with_sampler, stock_sampler, likeness, self._fewest_batches(mode)
            )
            if split is not None:
                return split
        return stock(loader, shuffle=shuffle, mode=mode)

    def choose_stock_sampler(
        self,
        stock: Callable[..., object],
        dataloader: DataLoader[Any],
        shuffle: bool,
        mode: "RunningStage | None" = None,
    ) -> object:
        """Lightning's sampler, except that it keeps a sequential order, and lets a rank have nothing to predict."""
        safeguards = self._context.safeguards
        if mode in (None, "train") and safeguards.keep_order and isinstance(dataloader.sampler, SequentialSampler):
            shuffle = False  # Lightning shuffles every training set
        if not (mode == "predict" and safeguards.match_calls):
            return stock(dataloader, shuffle=shuffle, mode=mode)
        with Patches() as patches:
            # Built for one rank, the sampler does not refuse an empty share.
            patches.set(self._trainer._data_connector, "trainer", _OneRank(self._trainer))
            sampler = stock(dataloader, shuffle=shuffle, mode=mode)
        if sampler is not dataloader.sampler and isinstance(sampler, DistributedSampler):
            arguments = self._strategy.distributed_sampler_kwargs
            sampler.num_replicas = arguments["num_replicas"]
            sampler.rank = arguments["rank"]
            sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
        return sampler

    def before_pass(self) -> None:
        """A hook may have looked into a loader on rank 0 alone. See Note [One order]."""
        if self._has_shared_passes:
            self._context.control.sync("starting a pass over the data")

    def _needs_splitting(self, loader: DataLoader[Any]) -> bool:
        return self._trainer._data_connector._requires_distributed_sampler(loader)

    def _fewest_batches(self, mode: "RunningStage") -> int:
        """The number of batches below which Lightning would refuse the Trainer's arguments."""
        trainer = self._trainer
        needed = 1
        if mode == "train" and trainer.check_val_every_n_epoch is not None:
            interval = getattr(trainer, "val_check_interval", None)  # there is none if it was given as a time
            if isinstance(interval, int):
                needed = interval
        limit = getattr(trainer, f"limit_{mode.dataloader_prefix}_batches")
        if isinstance(limit, float) and limit:
            needed = math.ceil(needed / limit)
        return max(1, needed)


class _OneRank:
    """The Trainer, as samplers would see it if it had one rank."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self.distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)
