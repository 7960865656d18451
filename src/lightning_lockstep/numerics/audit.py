"""Watches the first steps for what keeps the numbers from being one device's, and that we must not change."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.data.randomness import torch_digest
from lightning_lockstep.numerics import Parallel
from lightning_lockstep.numerics.drift import numbered
from lightning_lockstep.numerics.graph import Node, is_small
from lightning_lockstep.numerics.weights import LossReading
from lightning_lockstep.replication.wrapper import ReplicatedModule
from lightning_lockstep.sharding.running.exits import EXIT_NODE
from lightning_lockstep.trees import search

_MOST_PASSES, _MOST_NODES, _HASHED_VALUES = 16, 256, 2**16
_LINEAR = tuple(f"{name}Backward" for name in ("Add", "Sub", "Neg", "Mul", "Div", "Clone", "ToCopy", "View", "Stack"))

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


@dataclass
class Notes:
    """What one rank has seen, pass by pass. `means` has each one's denominator, and its weight for one item."""

    batches: list[int] = field(default_factory=list)
    data_sets: list[bytes] = field(default_factory=list)
    means: list[list[tuple[float, float]]] = field(default_factory=list)
    random_states: list[int] = field(default_factory=list)
    buffers: dict[str, bytes] = field(default_factory=dict)
    batch_norm: str | None = None
    has_uneven_terms: bool = False


class Audit:
    def __init__(self, context: ParallelContext) -> None:
        self._context, self._notes = context, Notes()
        self.is_on = context.safeguards.audit and context.dims.batch.size > 1
        self._batch: int | None = None
        self._random_state: int | None = None
        self._proportions: Tensor | None = None

    def note_data(self, fingerprint: bytes) -> None:
        """Of a data set that the ranks split among them."""
        if self.is_on:
            self._notes.data_sets.append(fingerprint)

    def note_batch(self, batch: Any) -> None:
        if self.is_on:
            parts = list(_contents(batch))
            self._batch = zlib.crc32(b"".join(parts)) if parts else None
            self._random_state = torch_digest(self._context.device)

    def note_loss(self, reading: LossReading, counts: Tensor | None, hooks: contextlib.ExitStack) -> None:
        notes = self._notes
        if not self.is_on or len(notes.means) == _MOST_PASSES:
            return
        notes.batches += [] if self._batch is None else [self._batch]
        if (state := torch_digest(self._context.device)) != self._random_state and self._random_state is not None:
            notes.random_states.append(state)
        self._batch, self._random_state = None, state
        notes.means.append(means := [])
        for node, denominator, items in () if reading.denominator is not None else _means_in(reading.last):

            def note(gradients: Any, denominator: float = denominator, items: float = items) -> None:
                if gradients[0] is not None:
                    means.append((denominator, float(gradients[0].detach()) / items if items else math.nan))

            hooks.enter_context(node.register_prehook(note))
        if counts is not None and len(counts) > 1 and counts.any():
            self._proportions = counts / counts.sum() if self._proportions is None else self._proportions
            notes.has_uneven_terms |= not torch.allclose(self._proportions, counts / counts.sum())

    def end_window(self) -> None:
        self._proportions = None

    def notes(self, parts: Sequence[Parallel]) -> Notes:
        buffers: dict[str, Tensor] = {}
        for number, part in enumerate(parts):
            is_wrapper = isinstance(part, ReplicatedModule)
            module = part.module if isinstance(part, ReplicatedModule) else part.root
            norms = {name: layer for name, layer in module.named_modules() if isinstance(layer, torch_compat.BatchNorm)}
            local = (name for name, layer in norms.items() if _normalises_alone(layer))
            self._notes.batch_norm = self._notes.batch_norm or next(local, None)
            if self._context.safeguards.sync_buffers and (not is_wrapper or getattr(part, "broadcast_buffers", True)):
                own = torch_compat.ignored_by_ddp(module)
                named = torch_compat.persistent_buffers(module)
                kept = ((name, b) for name, b in named if name not in own and name.rpartition(".")[0] not in norms)
                buffers |= {name + numbered("model", number): buffer for name, buffer in kept}
        self._notes.buffers = dict(zip(buffers, checksums(buffers.values()), strict=True))
        return self._notes

    def report(self, everyones: Sequence[Notes]) -> None:
        if not self._context.speaks_for_all:
            return
        for name, text in _findings(self._context.dims.batch.pick(everyones)):
            if name not in self._context.safeguards.silence:
                how = f"To silence this, pass safeguards=lockstep.Safeguards(silence=[{name!r}])."
                self._context.warn_once(name, f"The numbers will differ from one device's: {text} {how}")


def _findings(everyones: Sequence[Notes]) -> Iterator[tuple[str, str]]:
    first = everyones[0]
    if twins := _twins([notes.batches for notes in everyones]):
        yield "same_batches", _SAME_BATCHES.format(twins)
    if len({tuple(notes.data_sets) for notes in everyones if len(notes.data_sets) == len(first.data_sets)}) > 1:
        yield "other_data", _OTHER_DATA
    passes = zip(*(notes.means for notes in everyones), strict=False)
    alike = (mean for means in passes if len(set(map(len, means))) == 1 for mean in zip(*means, strict=True))
    if counts := next(filter(None, map(_unequal_counts, alike)), None):
        yield "unequal_counts", _UNEQUAL_COUNTS.format(counts)
    elif first.has_uneven_terms:
        yield "unequal_counts", _UNEVEN_TERMS
    if first.batch_norm is not None:
        yield "batchnorm", _BATCH_NORM.format(first.batch_norm)
    if names := [name for name, mine in first.buffers.items() if any(n.buffers.get(name) != mine for n in everyones)]:
        yield "buffers", _BUFFERS.format(names[0])
    if twins := _twins([notes.random_states for notes in everyones]):
        yield "same_random_numbers", _SAME_RANDOM_NUMBERS.format(twins)


def _twins(histories: list[list[int]]) -> str | None:
    """Two ranks with the same one. What never changes is a placeholder, and no data."""
    first_with: dict[tuple[int, ...], int] = {}
    for rank, history in enumerate(histories):
        if len(set(history)) > 1 and (other := first_with.setdefault(tuple(history), rank)) != rank:
            return f"ranks {other} and {rank}"
    return None


def _unequal_counts(means: Sequence[tuple[float, float]]) -> str | None:
    """The user may have made up for them, and then an item has one weight on all ranks."""
    counts, weights = [count for count, _ in means], [abs(weight) for count, weight in means if count > 0.5]
    if max(counts) - min(counts) < 0.5 or not weights or max(weights) <= min(weights) * 1.01:
        return None
    return f"from {min(counts):.0f} to {max(counts):.0f}"


def _means_in(last: Node | None) -> list[tuple[Node, float, float]]:
    """The means that a loss is a sum of: each one's node, its denominator, and what the node itself divides by."""
    found, waiting = [], [(last, 1.0)]
    for _ in range(_MOST_NODES):
        if not waiting or (step := waiting.pop())[0] is None:
            break
        node, denominator = step
        assert node is not None
        edges, divisor = node.next_functions, torch_compat.divisor_of(node)
        is_reduction = node.name() in ("SumBackward0", "MeanBackward0")
        if (count := torch_compat.target_count(node)) is not None:
            found.append((node, float(count), float(count)))
        elif (items := torch_compat.divisor_of_loss(node)) is not None:
            found.append((node, float(items if items != 1 else denominator), float(items)))
        elif is_reduction and not is_small(edges[0], most=1) and edges[0][0].name() != "StackBackward0":
            found.append((node, float(divisor or denominator), float(divisor or 1)))
        elif node.name() == "DivBackward0":
            if edges[1][0] is None and isinstance(divisor, Tensor) and divisor.numel() == 1:
                waiting.append((edges[0][0], denominator * float(divisor)))
        elif is_reduction or node.name().startswith((*_LINEAR, EXIT_NODE)):
            waiting += [(edge[0], denominator) for edge in edges if is_small(edge)]
    return found


def _normalises_alone(layer: Any) -> bool:
    has_run = layer.num_batches_tracked is None or bool(layer.num_batches_tracked)
    return layer.training and has_run and not isinstance(layer, nn.SyncBatchNorm)


def _contents(batch: object) -> Iterator[bytes]:
    """The batch's texts, and a sample of the values of each of its tensors."""
    for item in search(batch, (Tensor, str)):
        if isinstance(item, str):
            yield item.encode(errors="replace")
        elif type(item) is Tensor and item.layout == torch.strided and not (item.is_nested or item.is_meta):
            values = item.detach().reshape(-1)
            yield repr(values[:: len(values) // _HASHED_VALUES + 1].tolist()).encode()
