"""A sharded module as a whole: its units, the parameters that stay whole, and what spans a forward or backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from typing import cast

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call
from lightning_lockstep.replication.gradients import Averager
from lightning_lockstep.replication.state import buffer_shapes, sync_buffers
from lightning_lockstep.replication.usage import Usage
from lightning_lockstep.sharding.setup.options import ShardingOptions
from lightning_lockstep.sharding.setup.precision import Precision
from lightning_lockstep.sharding.traffic import Reducer
from lightning_lockstep.sharding.unit import UNITS_ADVICE, Backward, Unit, unit_of


class ShardedModel:
    usage: Usage
    has_ended, keeps_ranks_equal = False, True

    def __init__(
        self, root: nn.Module, options: ShardingOptions, precision: Precision, context: ParallelContext
    ) -> None:
        """`root` and its units have been through `fully_shard`, by us or by the user."""
        for inner in sharded_models(root):  # this one takes over its units
            inner.usage.close()
        assert context.mesh is not None
        self.root, self.options, self.precision, self.context = root, options, precision, context
        self.mesh, self.reducer = context.mesh, Reducer(Averager(None), context)
        self.spare_memory, self.backward = torch_compat.SpareMemory(), Backward()
        parameters, sharded = dict(root.named_parameters()), set(sharded_modules(root))
        names = {id(parameter): name for name, parameter in parameters.items()}
        self.units: list[Unit] = []
        for path, module in root.named_modules():
            if module in sharded:
                self.units.append(unit_of(module) or Unit(module))
                self.units[-1].join(self, path, names, quantises=options.weight_compression is not None)
        if options.reshard_after_forward is not None:  # for those that were sharded before, too
            for unit in self.units[1:]:
                unit.fsdp.controls.set_reshard_after_forward(self.mesh.reshards, recurse=False)
        self.usage, self.number = Usage(root, parameters), -1
        # In the order in which they are most likely needed.
        context.control.offer([self, *self.units, *(service for unit in self.units for service in unit.services)])
        context.control.sharded.add(self)
        self._writes = 0
        self._first_entered: Unit | None = None
        self._last_entered: Unit | None = None
        self._syncs, self._buffers_may_differ = True, False
        self._edits_ordered, self._stretch_of_forward = context.job.edits, -1
        overlaps = context.group(ranks=self.mesh.shards.get_group()).overlaps
        self.prefetches_forward = overlaps if options.forward_prefetch is None else options.forward_prefetch
        is_beside_compute = overlaps or (context.device.type != "cpu" and self.mesh.shards.size() > 1)
        self._gathers_early = is_beside_compute and options.forward_prefetch is not False
        self.own_averager = None if options.compression is None else Averager(options.compression)
        if self.own_averager is not None:
            self.use(self.own_averager)

    @property
    def averager(self) -> Averager:
        return self.reducer.averager

    def use(self, averager: Averager) -> None:
        """Every rank calls it."""
        averager.attach(self.context, is_sharded=True)
        self.reducer.averager = averager

    def first_units(self) -> list[Unit]:
        """Those that are worth gathering while the optimizer steps the others. See Note [Early gathers]."""
        first = self._first_entered
        units = dict.fromkeys([first, *first.successors()]) if first is not None and self._gathers_early else ()
        return [unit for unit in units if unit.fsdp.is_ordinary and not unit.fsdp.is_offloaded]

    def start(self) -> None:
        self.units[0].fsdp.start_as_root()

    def before_forward(self, unit: Unit) -> None:
        self.start()
        if torch.is_grad_enabled():
            if self._last_entered is None:
                self.context.job.backward_traffic.add(self)
            self._stretch_of_forward = self.context.control.stretches
            self._learn_order(unit)
        if unit is self.units[0] and self._buffers_may_differ and not self.root.training:
            if self.context.safeguards.sync_buffers and next(self.root.buffers(), None) is not None:
                self.context.announce(Call("syncing buffers", self.number, alone=True))
                self.serve()
            self._buffers_may_differ = False

    def serve(self) -> None:
        """All ranks are here. A sync point would begin a new stretch in the middle of a lone pass."""
        self.sync_buffers(self.context.world.channel.gather_objects(buffer_shapes(self.root.modules())))

    def count_new_writes(self) -> int:
        before, self._writes = self._writes, sum(unit.fsdp.count_writes() for unit in self.units)
        return self._writes - before

    def announce_in_backward(self, name: str) -> None:
        """A rank cannot catch up with a backward pass, so a sync point comes before it. The Trainer's will do."""
        control = self.context.control
        if self._stretch_of_forward == control.stretches and control.log.learns and self.context.safeguards.match_calls:
            kind = "" if self._syncs else " under no_sync"
            control.sync(f"the start of the backward pass{kind}", direct=True, advice=UNITS_ADVICE)
        self.context.announce(name, UNITS_ADVICE)

    def order_gather_after_edits(self, unit: Unit) -> None:
        if self._edits_ordered != self.context.job.edits:
            self._edits_ordered = self.context.job.edits
            unit.fsdp.gather_after_current_stream()

    def end_backward(self, reduce_the_rest: Callable[[], None]) -> None:
        """See Note [Unused parameters]. The units that are left, such as the root, can wait for the bitmap."""
        control, backward, usage = self.context.control, self.backward, self.usage
        reduces = self._syncs and not backward.builds_graph
        backward.is_ending = True
        try:
            if reduces and (self.context.safeguards.match_calls or usage.whole):
                here = [*backward.used_here, *usage.unsynced(), *(n for unit in self.units for n in unit.unreduced())]
                backward.used, _ = usage.agree(
                    control, "the end of the backward pass", here, direct=control.steps_next, advice=UNITS_ADVICE
                )
            else:
                control.end_direct_calls()
            reduce_the_rest()
        finally:
            self.backward = Backward()
        self._last_entered, self._buffers_may_differ = None, True
        self.reducer.wait()
        if reduces:
            used = backward.used or set()
            self.averager.average({n: p for n, p in usage.whole.items() if n in used}, self.context.data_group())
            self.averager.end(usage.take_back_zeros(used))
            usage.clear(control.steps_next)
        else:
            self.backward.used_here = backward.used_here

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Parameters, with this rank's part of their gradients and with those that no-sync holds back."""
        with torch_compat.without_subclass_hooks():
            parameters = self.usage.parameters.values()
            shown = [(p, torch_compat.local_tensor(p.grad)) for p in parameters if p.grad is not None]
        return [*shown, *(pair for unit in self.units for pair in unit.fsdp.whole_gradients())]

    def unsynced_parameters(self) -> list[nn.Parameter]:
        held_back = (self.usage.parameters[name] for unit in self.units for name in unit.unreduced())
        return [*held_back, *self.usage.unsynced().values()]

    def sync_gradients(self) -> None:
        """Reduce what no backward pass has, as when the last batch of an accumulation was skipped."""
        self.start()
        self.units[0].fsdp.finish_backward()

    def sync_buffers(self, shapes: list[int] | None = None) -> None:
        self._buffers_may_differ = False
        if self.context.safeguards.sync_buffers:
            sync_buffers(self.root, self.context, shapes=shapes)

    def free_gathered(self) -> None:
        """The shards have changed, so copies that were kept gathered are stale."""
        for unit in self.units:
            if not unit.is_running:
                unit.free_gathered()

    def end(self) -> None:
        """It is about to be unsharded."""
        if self.unsynced_parameters():
            self.sync_gradients()
        self.forget_pass()
        self.usage.close()
        self.context.control.sharded.discard(self)
        self.has_ended = True

    def forget_pass(self) -> None:
        """The last forward pass will get no backward pass."""
        self._last_entered, self.backward = None, Backward()
        for unit in self.units:
            unit.fsdp.forget_pass()
        self.free_gathered()

    def abandon_backward(self) -> None:
        self.context.control.sync("going on after a backward pass that raised")
        self.reducer.wait()
        self.usage.take_back_zeros(self.usage.parameters)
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
        self.start()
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
            if self._last_entered is None:
                self._first_entered = unit
            elif unit is not self.units[0]:
                self._last_entered.successor = unit
            self._last_entered = unit


def _set_sync(unit: Unit, reduce: bool, all_reduce: bool, reshard: bool) -> None:
    unit.fsdp.controls.set_requires_gradient_sync(reduce, recurse=False)
    unit.fsdp.controls.set_requires_all_reduce(all_reduce, recurse=False)
    unit.fsdp.controls.set_reshard_after_backward(reshard, recurse=False)


def sharded_models(module: nn.Module) -> list[ShardedModel]:
    """The sharded models that have a unit in `module`."""
    return list(dict.fromkeys(cast(ShardedModel, unit.model) for unit in map(unit_of, module.modules()) if unit))


def sharded_modules(module: nn.Module, root_only: bool = False) -> list[nn.Module]:
    """The modules in `module` that are sharded as units, parents first. `root_only` gives the outermost ones."""
    units = list(filter(torch_compat.is_fully_sharded, module.modules()))
    if not root_only:
        return units
    nested = {inner for unit in units for inner in unit.modules() if inner is not unit}
    return [unit for unit in units if unit not in nested]
