"""Deals samples out so that the ranks together see what one device would see."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DistributedSampler, SequentialSampler

from lightning_lockstep.adapters.lightning_compat.safeguard import Safeguard
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.patches import Patches


class Samplers(Safeguard):
    def __init__(self, trainer: Any, context: ParallelContext) -> None:
        super().__init__(trainer, context)
        self.wrap(trainer._data_connector, "_resolve_sampler", self._resolve)

    def _resolve(self, resolve: Callable[..., Any], dataloader: Any, shuffle: bool, mode: Any = None) -> Any:
        safeguards, shares = self.context.safeguards, self.trainer.distributed_sampler_kwargs
        if mode in (None, "train"):
            # Lightning shuffles every training set, whatever its loader says.
            source = getattr(dataloader.batch_sampler, "sampler", dataloader.sampler)
            shuffle &= not (safeguards.keep_order and isinstance(source, SequentialSampler))
            return resolve(dataloader, shuffle=shuffle, mode=mode)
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
