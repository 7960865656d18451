"""A sharded module as a whole: its units, the parameters that stay whole, and what spans a forward or backward pass."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_lockstep.agreement import Safeguards, meet, sync_buffers, used_anywhere
from lightning_lockstep.agreement.meeting import offer, request
from lightning_lockstep.comm import current_world
from lightning_lockstep.replication import Averager, UsageTracker
from lightning_lockstep.sharding.mesh import Mesh
from lightning_lockstep.sharding.options import ShardingOptions
from lightning_lockstep.sharding.precision import Precision
from lightning_lockstep.sharding.tensor import ShardedTensor
from lightning_lockstep.sharding.traffic import Reducer
from lightning_lockstep.sharding.unit import Unit, unit_of
from lightning_lockstep.torch_compat import SpareMemory


class ShardedModel:
    live: ClassVar["weakref.WeakSet[ShardedModel]"] = weakref.WeakSet()

    def __init__(self, root: nn.Module, options: ShardingOptions, precision: Precision, mesh: Mesh) -> None:
        """`root` and its units have been through `fully_shard`, by us or by the user."""
        for inner in sharded_models(root):
            inner.dissolve()
        self.root, self.options, self.precision, self.mesh = root, options, precision, mesh
        self.safeguards = Safeguards()
        self.reducer = Reducer(Averager(None), mesh.replica_group)
        self.spare_memory = SpareMemory()
        self.units: list[Unit] = []
        names = {id(parameter): name for name, parameter in root.named_parameters()}
        sharded = set(sharded_modules(root))
        for path, module in root.named_modules():
            if module in sharded:
                self.units.append(unit_of(module) or Unit(module))
                self.units[-1].join(self, path, names)
        self.number = -1
        self._number_services()
        self._whole = UsageTracker(root, {n: p for n, p in root.named_parameters() if not isinstance(p, DTensor)})
        self._last_entered: Unit | None = None
        self._syncs = True
        self.builds_graph = self.is_ending_backward = False
        self._writes_ordered = ShardedTensor.writes
        self._buffers_may_differ = False
        shard_group = current_world().group(mesh.device, mesh.shards.get_group())
        self.prefetches_forward = shard_group.overlaps if options.forward_prefetch is None else options.forward_prefetch
        self.live.add(self)

    @property
    def averager(self) -> Averager:
        return self.reducer.averager

    def dissolve(self) -> None:
        """An outer model takes over the units."""
        self._whole.close()
        self.live.discard(self)

    def before_forward(self, unit: Unit) -> None:
        self.units[0].fsdp.start_as_root()
        if torch.is_grad_enabled():
            if self._last_entered is None:
                current_world().backward_traffic.add(self)
            self._learn_order(unit)
        if unit is self.units[0] and self._buffers_may_differ and not self.root.training:
            if self.safeguards.match_calls and next(self.root.buffers(), None) is not None:
                request("syncing buffers", self.number)  # this rank may be evaluating alone
            self.sync_buffers()

    def serve(self) -> None:
        self.sync_buffers()

    def order_gather_after_edits(self, unit: Unit) -> None:
        if self._writes_ordered != ShardedTensor.writes:
            self._writes_ordered = ShardedTensor.writes
            unit.fsdp.gather_after_current_stream()

    def end_backward(self, reduce_the_rest: Callable[[], None]) -> None:
        self.is_ending_backward = True
        try:
            reduce_the_rest()
        finally:
            self.is_ending_backward = False
        self._last_entered, self._buffers_may_differ = None, True
        self.reducer.wait()
        builds_graph, self.builds_graph = self.builds_graph, False
        if builds_graph or not self._syncs:
            return
        trainable = {
            name: p for name, p in self._whole.parameters.items() if p.requires_grad or name in self._whole.since_sync
        }
        if trainable:
            used_here = self._whole.unsynced()
            flags = used_anywhere("averaging the parameters kept whole", [name in used_here for name in trainable])
            used = {name: trainable[name] for name, is_used in zip(trainable, flags, strict=True) if is_used}
            self.averager.average(used, current_world().group(self.mesh.device))
            self._whole.clear()
        self.averager.end()

    def unsynced_parameters(self) -> list[nn.Parameter]:
        held_back = [p for unit in self.units for p in unit.held_back()]
        return [*held_back, *self._whole.unsynced().values()]

    def refuse_newcomers(self, parameters: Iterable[torch.Tensor]) -> None:
        self._whole.refuse_newcomers(parameters)

    def sync_gradients(self) -> None:
        """Reduce what no backward pass has, as when the last batch of an accumulation was skipped."""
        self.units[0].fsdp.start_as_root()
        self.units[0].fsdp.finish_backward()

    def sync_buffers(self) -> None:
        self._buffers_may_differ = False
        if self.safeguards.sync_buffers:
            sync_buffers(self.root)

    def free_gathered(self) -> None:
        """The shards have changed, so copies that were kept gathered are stale."""
        for unit in self.units:
            if not unit.is_running:
                unit.free_gathered()

    def forget_pass(self) -> None:
        """The last forward pass will get no backward pass."""
        self._last_entered, self.builds_graph = None, False
        for unit in self.units:
            unit.fsdp.forget_pass()
        self.free_gathered()

    def abandon_backward(self) -> None:
        meet("going on after a backward pass that raised")
        self.reducer.wait()
        self.averager.begun = False
        self.forget_pass()
        for unit in self.units:
            unit.drop_unseen_gradients()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Hold gradients back, and keep gathered what the next forward pass would only gather again to keep."""
        if self.options.keep_gradients_sharded:
            yield
            return
        self.units[0].fsdp.start_as_root()
        before = {unit: unit.fsdp.sync_settings for unit in self.units if unit.services}
        synced, self._syncs = self._syncs, False
        try:
            for unit in before:
                _set_sync(unit, False, False, before[unit][2] and unit.fsdp.reshards_after_forward)
            yield
        finally:
            self._syncs = synced
            for unit, settings in before.items():
                _set_sync(unit, *settings)

    def _learn_order(self, unit: Unit) -> None:
        if unit.services and unit is not self._last_entered:
            if self._last_entered is not None and unit is not self.units[0]:
                self._last_entered.successor = unit
            self._last_entered = unit

    def _number_services(self) -> None:
        """In the order in which they are most likely needed."""
        offer([self, *self.units, *(service for unit in self.units for service in unit.services)])


def _set_sync(unit: Unit, reduce: bool, all_reduce: bool, reshard: bool) -> None:
    unit.module.set_requires_gradient_sync(reduce, recurse=False)
    unit.module.set_requires_all_reduce(all_reduce, recurse=False)
    unit.module.set_reshard_after_backward(reshard, recurse=False)


def sharded_models(module: nn.Module) -> list[ShardedModel]:
    """The sharded models that have a unit in `module`."""
    return list(dict.fromkeys(unit.model for unit in map(unit_of, module.modules()) if unit is not None))


def sharded_modules(module: nn.Module, root_only: bool = False) -> list[nn.Module]:
    """The modules in `module` that are sharded as units, parents first. `root_only` gives the outermost ones."""
    units: list[nn.Module] = [inner for inner in module.modules() if isinstance(inner, FSDPModule)]
    if not root_only:
        return units
    nested = {inner for unit in units for inner in unit.modules() if inner is not unit}
    return [unit for unit in units if unit not in nested]
