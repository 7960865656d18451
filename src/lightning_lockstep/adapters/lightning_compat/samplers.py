"""Deals samples out so that the ranks together see what one device would see."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler, SequentialSampler

from lightning_lockstep.adapters.lightning_compat.patches import Patches
from lightning_lockstep.agreement import Safeguards


def guard_samplers(trainer: Any, safeguards: Safeguards, patches: Patches) -> None:
    patches.wrap(trainer._data_connector, "_resolve_sampler", partial(_resolve, trainer, safeguards))


def _resolve(
    trainer: Any, safeguards: Safeguards, resolve: Callable[..., Any], dataloader: Any, shuffle: bool, mode: Any = None
) -> Any:
    if mode in (None, "train"):
        # Lightning shuffles every training set, whatever its loader says.
        source = getattr(dataloader.batch_sampler, "sampler", dataloader.sampler)
        shuffle &= not (safeguards.keep_order and isinstance(source, SequentialSampler))
        return resolve(dataloader, shuffle=shuffle, mode=mode)
    if not (safeguards.exact_evaluation or (mode == "predict" and safeguards.match_calls)):
        return resolve(dataloader, shuffle=shuffle, mode=mode)
    # Built for one rank, the sampler neither pads, warns of padding nor refuses an empty share.
    shares = trainer.distributed_sampler_kwargs
    with trainer.strategy._sampling_alone():
        sampler = resolve(dataloader, shuffle=shuffle, mode=mode)
    if sampler is not dataloader.sampler and isinstance(sampler, DistributedSampler):
        sampler.num_replicas, sampler.rank = shares["num_replicas"], shares["rank"]
        sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
    return sampler
