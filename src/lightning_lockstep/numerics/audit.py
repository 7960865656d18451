"""Watches the first steps for what keeps the numbers from being one device's, and that we must not change."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.randomness import torch_digest
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.numerics.drift import numbered
from lightning_lockstep.numerics.means import means_in
from lightning_lockstep.numerics.weights import LossReading
from lightning_lockstep.replication.wrapper import ReplicatedModule
from lightning_lockstep.trees import search

_MOST_PASSES = 16
_HASHED_VALUES = 2**16

_SAME_BATCHES = (
    "{} get identical batches, so the work is doubled and the batch is no larger. Let the IterableDataset take every "
    "world_size-th sample from its rank on, or give the loader a DistributedSampler."
)
_OTHER_DATA = (
    "the ranks built different data sets, and each takes a share of its own. After a random_split without a seed, one "
    "rank trains on another's validation rows. Call seed_everything before the data is made or split, or pass "
    "use_distributed_sampler=False if each rank is meant to have its own data."
)
_UNEQUAL_COUNTS = (
    "the loss has a mean of a number of tokens or other items that differs between the ranks ({}), so an item counts "
    "for more on some ranks. Write lockstep.weighted(mean, count) in the mean's place."
)
_UNEVEN_TERMS = (
    "the loss has weighted terms whose counts are in another proportion in each accumulated batch, and all terms get "
    "the first one's weights for the batches. Use larger batches or more ranks in place of accumulation."
)
_BATCH_NORM = (
    "the BatchNorm layer {} takes its statistics from each rank's batch alone. Pass sync_batchnorm=True, or in Fabric "
    "call torch.nn.SyncBatchNorm.convert_sync_batchnorm before setup."
)
_BUFFERS = (
    "the buffer {} changes differently on each rank, and only rank 0's values survive. All-reduce what you add to it."
)
_SAME_RANDOM_NUMBERS = (
    "{} draw the same random numbers in a step, as after seed_everything, so their samples get the same dropout masks "
    "and noise. Pass seed_per_rank=True to the strategy, unless the numbers are meant for the whole batch."
)


class _Mean(NamedTuple):
    """One mean in one pass's loss."""

    denominator: float
    weight_of_an_item: float


class _Finding(NamedTuple):
    name: str  # one of `safeguards.FINDINGS`
    text: str


@dataclass
class Observations:
    """What one rank has seen."""

    # For each pass: a checksum of the batch, the loss's means, and the random state if the pass has changed it.
    batches: list[int] = field(default_factory=list)
    means: list[list[_Mean]] = field(default_factory=list)
    random_states: list[int] = field(default_factory=list)
    # The fingerprint of each data set that the ranks split.
    data_sets: list[bytes] = field(default_factory=list)
    # A checksum of each buffer that will be overwritten with rank 0's.
    buffers: dict[str, bytes] = field(default_factory=dict)
    # The name of a layer that takes its statistics from this rank alone.
    batch_norm: str | None = None
    has_uneven_terms: bool = False


class Audit:
    """Collects this rank's observations while it `is_on`, and warns of what all ranks' show together."""

    def __init__(self, context: ParallelContext) -> None:
        self.is_on = context.safeguards.audit and context.dims.batch.size > 1
        self._context = context
        self._seen = Observations()
        # Checksums from the start of the current pass.
        self._batch: int | None = None
        self._random_state: int | None = None
        # Between the weighted terms' counts, in the first pass since an optimizer step.
        self._proportions: Tensor | None = None

    def note_data(self, fingerprint: bytes) -> None:
        """Record the fingerprint of a data set that the ranks split among them."""
        if self.is_on:
            self._seen.data_sets.append(fingerprint)

    def note_batch(self, batch: object) -> None:
        """Record the batch that a pass begins with, and the random state."""
        if self.is_on:
            contents = list(_contents(batch))
            self._batch = zlib.crc32(b"".join(contents)) if contents else None
            self._random_state = torch_digest(self._context.device)

    def note_loss(self, reading: LossReading, counts: Tensor | None, hooks: contextlib.ExitStack) -> None:
        """Record a pass whose backward pass comes next. `counts` are its weighted terms', summed over the ranks."""
        seen = self._seen
        if not self.is_on or len(seen.means) == _MOST_PASSES:
            return
        if self._batch is not None:
            seen.batches.append(self._batch)
        self._batch = None

        random_state = torch_digest(self._context.device)
        if self._random_state is not None and random_state != self._random_state:
            seen.random_states.append(random_state)
        self._random_state = random_state

        means: list[_Mean] = []
        seen.means.append(means)
        if reading.denominator is None:  # or the loss is weighed already
            for node, denominator, own_divisor in means_in(reading.last):
                hooks.enter_context(node.register_prehook(partial(_record_mean, means, denominator, own_divisor)))

        if counts is not None and len(counts) > 1 and counts.any():
            proportions = counts / counts.sum()
            if self._proportions is None:
                self._proportions = proportions
            seen.has_uneven_terms |= not torch.allclose(self._proportions, proportions)

    def end_window(self) -> None:
        self._proportions = None

    def observations(self, models: Sequence[Parallel]) -> Observations:
        """Look at the models' layers and buffers, and return all that this rank has seen."""
        buffers: dict[str, Tensor] = {}
        for number, model in enumerate(models):
            module = model.module if isinstance(model, ReplicatedModule) else model.root
            norms = {name: layer for name, layer in module.named_modules() if isinstance(layer, torch_compat.BatchNorm)}
            if not self._seen.batch_norm:
                self._seen.batch_norm = next((name for name, layer in norms.items() if _normalises_alone(layer)), None)
            keeps_own_buffers = isinstance(model, ReplicatedModule) and not model.broadcast_buffers
            if keeps_own_buffers or not self._context.safeguards.sync_buffers:
                continue
            ignored = torch_compat.ignored_by_ddp(module)
            for name, buffer in torch_compat.persistent_buffers(module):
                layer_name, _, _ = name.rpartition(".")
                if name not in ignored and layer_name not in norms:
                    buffers[name + numbered("model", number)] = buffer
        self._seen.buffers = dict(zip(buffers, checksums(buffers.values()), strict=True))
        return self._seen

    def report(self, everyones: Sequence[Observations]) -> None:
        """Warn of each finding in the observations of all ranks in the world, unless it is silenced."""
        if not self._context.speaks_for_all:
            return
        for name, text in _findings(self._context.dims.batch.pick(everyones)):
            if name not in self._context.safeguards.silence:
                how = f"To silence this, pass safeguards=lockstep.Safeguards(silence=[{name!r}])."
                self._context.warn_once(name, f"The numbers will differ from one device's: {text} {how}")


def _record_mean(
    means: list[_Mean], denominator: float, own_divisor: float, gradients: Sequence[Tensor | None]
) -> None:
    """A hook on a mean's node. The gradient that reaches it has all the factors that the user has put on it."""
    gradient = gradients[0]
    if gradient is not None:
        means.append(_Mean(denominator, float(gradient.detach()) / own_divisor if own_divisor else math.nan))


def _findings(everyones: Sequence[Observations]) -> Iterator[_Finding]:
    first = everyones[0]
    twins = _twins([seen.batches for seen in everyones])
    if twins:
        yield _Finding("same_batches", _SAME_BATCHES.format(twins))

    data_sets = {tuple(seen.data_sets) for seen in everyones if len(seen.data_sets) == len(first.data_sets)}
    if len(data_sets) > 1:
        yield _Finding("other_data", _OTHER_DATA)

    counts = next(filter(None, map(_unequal_counts, _matching_means(everyones))), None)
    if counts:
        yield _Finding("unequal_counts", _UNEQUAL_COUNTS.format(counts))
    elif first.has_uneven_terms:
        yield _Finding("unequal_counts", _UNEVEN_TERMS)

    if first.batch_norm is not None:
        yield _Finding("batchnorm", _BATCH_NORM.format(first.batch_norm))

    for name, checksum in first.buffers.items():
        if any(seen.buffers.get(name) != checksum for seen in everyones):
            yield _Finding("buffers", _BUFFERS.format(name))
            break

    twins = _twins([seen.random_states for seen in everyones])
    if twins:
        yield _Finding("same_random_numbers", _SAME_RANDOM_NUMBERS.format(twins))


def _twins(histories: list[list[int]]) -> str | None:
    """Name two ranks that have the same history. One that never changes is of a placeholder, and does not count."""
    first_with: dict[tuple[int, ...], int] = {}
    for rank, history in enumerate(histories):
        if len(set(history)) > 1:
            other = first_with.setdefault(tuple(history), rank)
            if other != rank:
                return f"ranks {other} and {rank}"
    return None


def _matching_means(everyones: Sequence[Observations]) -> Iterator[Sequence[_Mean]]:
    """Yield each mean of each pass, as all ranks have it. A pass in which they have unequally many is left out."""
    for of_one_pass in zip(*(seen.means for seen in everyones), strict=False):
        if len(set(map(len, of_one_pass))) == 1:
            yield from zip(*of_one_pass, strict=True)


def _unequal_counts(means: Sequence[_Mean]) -> str | None:
    """Word the range of one mean's counts over the ranks, if they differ.

    The user may have made up for that, and then an item has one weight on all ranks.
    """
    counts = [mean.denominator for mean in means]
    weights = [abs(mean.weight_of_an_item) for mean in means if mean.denominator > 0.5]
    if max(counts) - min(counts) < 0.5 or not weights or max(weights) <= min(weights) * 1.01:
        return None
    return f"from {min(counts):.0f} to {max(counts):.0f}"


def _normalises_alone(layer: torch_compat.BatchNorm) -> bool:
    has_run = layer.num_batches_tracked is None or bool(layer.num_batches_tracked)
    return layer.training and has_run and not isinstance(layer, nn.SyncBatchNorm)


def _contents(batch: object) -> Iterator[bytes]:
    """Yield the batch's texts, and a sample of the values of each of its tensors."""
    for item in search(batch, (Tensor, str), depth=4):
        if isinstance(item, str):
            yield item.encode(errors="replace")
        elif type(item) is Tensor and item.layout == torch.strided and not (item.is_nested or item.is_meta):
            values = item.detach().reshape(-1)
            yield repr(values[:: len(values) // _HASHED_VALUES + 1].tolist()).encode()
