"""A sharded module as a whole: its units, the parameters that stay whole, and what spans a forward or backward pass."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call, Service
from lightning_lockstep.replication.batchnorm.calls import norm_calls
from lightning_lockstep.replication.buffers import SharedBuffers
from lightning_lockstep.replication.gradients import Averager
from lightning_lockstep.replication.usage import Usage
from lightning_lockstep.sharding.running.accumulation import Sync, Unaveraged
from lightning_lockstep.sharding.running.backward import Backward
from lightning_lockstep.sharding.running.buffers import Buffers, SpareWeights
from lightning_lockstep.sharding.running.calls import UNITS_ADVICE, Calls, Purpose, UnitCall
from lightning_lockstep.sharding.running.held_back import set_gradient
from lightning_lockstep.sharding.running.in_flight import ReductionsInFlight
from lightning_lockstep.sharding.running.run_counts import RunCounts
from lightning_lockstep.sharding.running.streams import GatherStreams
from lightning_lockstep.sharding.running.unit import Unit, unit_of
from lightning_lockstep.sharding.setup.mesh import Resharding
from lightning_lockstep.sharding.setup.options import ShardingOptions
from lightning_lockstep.sharding.setup.precision import Precision
from lightning_lockstep.sharding.tensors.lending import lender

# After this many backward passes that the user's edits of gradients have followed, those are taken to be alike.
_COMPARED_PASSES = 3


class ShardedModel:
    """Steers the units of one root module through their passes. `setup/build.py` makes it."""

    keeps_ranks_equal = True

    def __init__(
        self,
        root: nn.Module,
        options: ShardingOptions,
        precision: Precision,
        resharding: Resharding,
        context: ParallelContext,
    ) -> None:
        """Take over `root` and its units, which have been through `fully_shard`, by us or by the user."""
        for inner in sharded_models(root):  # this one takes over its units
            inner.usage.close()
        self.root = root
        self.options = options
        self.precision = precision
        self.context = context
        self.dims = context.dims
        self.resharding = resharding
        self.averager = Averager(None)
        self.sync = Sync.ALL
        self.unaveraged: Unaveraged = Unaveraged(self)
        self.number = -1  # `Control` gives it one
        self.has_ended = False
        self.has_run = False
        self._backward_passes = 0
        self._passes_with_edits: set[int] = set()  # the first after which the user has added to a gradient
        self._has_started = False
        self._shared_buffers = SharedBuffers(root)
        self._buffers_may_differ = False
        # Whether a shard was differentiated outside its unit. Such gradients reach `.grad` at any time.
        self.has_outside_gradients = False
        # Whether the user works with this rank's own gradients, such as `autograd.grad` returns for a shard.
        self.has_local_gradients = False
        self._writes = 0

        shards = context.group(self.dims.shard)
        # With one gather under way, a network idles until the next is asked for.
        gathers_over_network = shards.overlaps
        self.prefetches_forward = gathers_over_network if options.forward_prefetch is None else options.forward_prefetch
        self.reduces_over_network = gathers_over_network or context.group(self.dims.gradients).overlaps
        self.calls = Calls()
        self.run_counts: RunCounts = RunCounts(self)
        self.backward: Backward = Backward(self, units_ahead=2 if gathers_over_network else 1)
        self.reductions = ReductionsInFlight()
        self.buffers = Buffers(keeps=shards.transport_is_ours)
        self.spare_weights = SpareWeights(keeps=shards.transport_is_ours)

        parameters = dict(root.named_parameters())
        self.units = self._take_units({id(parameter): name for name, parameter in parameters.items()})
        gathers = any(unit.weights.shards and unit.shard_group.size() > 1 for unit in self.units)
        self.streams = GatherStreams(context.device if gathers else torch.device("cpu"))
        if options.reshard_after_forward is not None:  # for those that were sharded before, too
            for unit in self.units[1:]:
                unit.fsdp.controls.set_reshard_after_forward(resharding.after_forward, recurse=False)
        self.usage: Usage = Usage(root, parameters)
        self.norm_layers = norm_calls(context).add_model(self, root, context)
        context.control.add_sharded(self, list(self._services()))
        self.own_averager = None if options.compression is None else Averager(options.compression)
        if self.own_averager is not None:
            self.use(self.own_averager)

    def _take_units(self, names: dict[int, str]) -> list[Unit]:
        """Make a `Unit` for each of FSDP2's, or take it from an inner model. The root comes first."""
        paths = {module: path for path, module in self.root.named_modules()}
        together: defaultdict[int, list[nn.Module]] = defaultdict(list)
        for module in sharded_modules(self.root):
            together[torch_compat.FsdpUnit(module).key].append(module)
        units = [unit_of(modules[0]) or Unit(modules) for modules in together.values()]
        for unit in units:
            unit.join(self, paths[unit.modules[0]], names)
        return units

    def _services(self) -> Iterator[Service]:
        """All that one rank may ask the others for, in the order in which it is most likely needed."""
        yield self
        yield from self.units
        for unit in reversed(self.units):
            if unit.weights.shards:
                yield unit.all_gather
                yield unit.reduction.uneven
        for unit in self.units:
            yield from unit.weights.services
        yield self.unaveraged
        yield lender
        for layer in self.norm_layers:
            yield layer.forward
            yield layer.backward

    @property
    def is_training(self) -> bool:
        """Whether it is inside a pass that all ranks make."""
        return torch_compat.in_backward() or (bool(self.calls.running) and not self.calls.may_be_alone)

    @property
    def is_running(self) -> bool:
        return bool(self.calls.running)

    @property
    def running_part(self) -> str:
        return self.calls.running[-1].unit.label if self.calls.running else ""

    @property
    def has_had_backward(self) -> bool:
        return self._backward_passes > 0

    def may_get_local_gradients(self) -> bool:
        """Whether a whole tensor that the user is about to add to a gradient is to be compared between the ranks."""
        if not self.has_local_gradients and self.usage.has_drawn_since_averaging():  # any rank's rows of noise will do
            return False
        if len(self._passes_with_edits) < _COMPARED_PASSES:
            self._passes_with_edits.add(self._backward_passes)
        return self.has_local_gradients or self._backward_passes in self._passes_with_edits

    def before_norm_collective(self) -> None:
        if self.backward.is_unfinished:
            self.wait_for_backward()

    def use(self, averager: Averager) -> None:
        """Average the gradients with `averager` from now on. Every rank calls it."""
        averager.attach(self.context, is_sharded=True)
        self.averager = averager

    def start(self) -> None:
        """Tell FSDP2 which unit is the root, before any runs. From then on the model can join no larger one."""
        if self._has_started:
            return
        with contextlib.ExitStack() as stack:
            for unit in self.units:  # FSDP2 takes over whatever is on the modules
                stack.enter_context(unit.weights.showing_shards())
            with torch_compat.without_subclass_hooks():
                self.units[0].fsdp.start_as_root()
        torch_compat.remove_fsdps_state_hooks(self.root.modules())
        self._has_started = True

    def before_forward(self, call: UnitCall) -> None:
        """Note that a unit's call begins. Before an evaluation, give all ranks the same buffers."""
        self.has_run = True
        if call.purpose is Purpose.TRAINING:
            if len(self.calls.running) == 1:
                self.backward.routes.begin_forward_pass()
            self.context.control.backward_traffic.add(self)
            self.context.control.forward_passes.note_forward(self.number)
        if call.unit is self.units[0] and self._buffers_may_differ and not self.root.training:
            if self.context.safeguards.sync_buffers and next(self.root.buffers(), None) is not None:
                self.context.announce(Call("syncing buffers", self.number, alone=True))
                self.serve()
            self._buffers_may_differ = False

    def after_forward(self, call: UnitCall) -> None:
        """Remember a call that has ended, if a backward pass may go through it."""
        running = self.calls.running
        is_in_training = bool(running) and running[0].purpose is Purpose.TRAINING  # and so made by all ranks
        if call.purpose is Purpose.TRAINING or (call.purpose is Purpose.REENTRANT and is_in_training):
            self.backward.routes.add(call)
            self.run_counts.note_call(call.unit)

    def after_backward(self) -> None:
        self._end_step()
        self.context.control.forward_passes.note_backward()
        self._backward_passes += 1
        self._buffers_may_differ = True

    def _end_step(self) -> None:
        """Drop what is kept from one unit to the next: what has been called, and the memory for reuse."""
        self.calls.end_step()
        for layer in self.norm_layers:
            layer.end_step()
        self.buffers.clear()
        self.spare_weights.clear()

    def serve(self) -> None:
        """Broadcast rank 0's buffers, because a rank is about to evaluate, perhaps alone.

        This uses the raw channel. A sync point would reset the call log in the middle of that rank's pass.
        """
        self.sync_buffers(self.context.world.channel.gather_objects(self._shared_buffers.note_layout()))

    def count_new_writes(self) -> int:
        """How often this rank's shards were written to since the last call."""
        shards = [shard for unit in self.units for shard in unit.weights.shards]
        before = self._writes
        self._writes = torch_compat.count_local_writes(shards)
        return self._writes - before

    def wait_for_backward(self, advice: str = UNITS_ADVICE) -> None:
        """Wait until all ranks have come to the backward pass. In one pass only the first call can wait."""
        if self.context.safeguards.match_calls:
            self.context.control.begin_backward(advice, is_reducing=self.sync is not Sync.NONE)

    def announce_in_backward(self, name: str, advice: str) -> None:
        """Announce a collective that is made in or right before a backward pass."""
        self.wait_for_backward(advice)
        self.context.announce(name, advice)

    def gradients(self) -> list[tuple[Tensor, Tensor]]:
        """Parameters, with this rank's part of their gradients and with those that no-sync holds back."""
        with torch_compat.without_subclass_hooks():
            parameters = self.usage.parameters.values()
            shown = [(p, torch_compat.local_tensor(p.grad)) for p in parameters if p.grad is not None]
        return [*shown, *self._whole_gradients()]

    def unsynced_parameters(self) -> list[nn.Parameter]:
        """The parameters with a gradient that the ranks have not averaged yet."""
        held_back = [shard for shard, _ in self._whole_gradients()]
        return [*held_back, *self.unaveraged.parameters().values(), *self.usage.unsynced().values()]

    def _whole_gradients(self) -> list[tuple[nn.Parameter, Tensor]]:
        """The gradients that have not been reduced, each with its sharded parameter."""
        pairs = (pair for unit in self.units for pair in zip(unit.weights.shards, unit.weights.copies, strict=False))
        return [(shard, copy.grad) for shard, copy in pairs if copy.grad is not None]

    def sync_gradients(self) -> None:
        """Reduce what no backward pass has, as when the last batch of an accumulation was skipped."""
        self.start()
        if self.backward.is_unfinished and not torch_compat.in_backward():
            self.abandon_backward()
        with contextlib.ExitStack() as stack:  # the caller may be under no-sync
            stack.callback(setattr, self, "sync", self.sync)
            self.sync = Sync.ALL
            for unit in self.units:
                stack.enter_context(unit.fsdp.reduces.released())
            self.backward.run_empty()

    def sync_buffers(self, layouts: list[int] | None = None) -> None:
        self._buffers_may_differ = False
        if self.context.safeguards.sync_buffers:
            self._shared_buffers.sync(self.context, layouts=layouts)

    def free_gathered(self) -> None:
        """Free the copies that were kept gathered. They are stale once the shards have changed."""
        for unit in self.units:
            if not unit.is_running:
                unit.unpin()
                unit.free_gathered()

    def end(self) -> None:
        """Finish all that is under way and leave the run, because the model is about to be unsharded."""
        if self.unsynced_parameters():
            self.sync_gradients()
        self.forget_pass()
        self.usage.close()
        self.context.control.remove_sharded(self)
        self.has_ended = True

    def forget_pass(self) -> None:
        """Drop all state of a pass that will not be completed. The gradients so far stay.

        Either the last forward pass will get no backward pass, or one of the two was cut short.
        """
        self.backward.forget()
        self._end_step()
        self.calls.running.clear()
        if self._has_started:
            self._reset_fsdp()
        self.free_gathered()

    def _reset_fsdp(self) -> None:
        """Make FSDP2 leave its pass, and keep it from reducing or dropping gradients as it does."""
        tensors = [tensor for unit in self.units for tensor in (*unit.weights.shards, *unit.weights.copies)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_compat.without_subclass_hooks())
            for unit in self.units:  # see Note [Units that were never gathered]
                stack.enter_context(unit.fsdp.reduces.off() if unit.weights.copies else unit.fsdp.reduces.released())
            for tensor in tensors:
                stack.callback(set_gradient, tensor, tensor.grad)
                tensor.grad = None
            self.units[0].fsdp.reset_as_root()
        for unit in self.units:
            unit.after_reset()

    def abandon_backward(self) -> None:
        """Go on after a backward pass that raised, perhaps inside a forward pass."""
        self.context.control.sync("going on after a backward pass that raised")
        self.reductions.wait()
        self.usage.take_back_zeros(self.usage.parameters)
        self.averager.begun = False
        running = list(self.calls.running)
        self.forget_pass()
        self.calls.running.extend(running)
        for unit in self.units:
            unit.held_back.drop_others()
            if unit.is_running:
                unit.resume()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Accumulate, and send as little as the options allow."""
        return self._accumulating(holds_whole=not self.options.keep_gradients_sharded)

    def accumulating(self) -> contextlib.AbstractContextManager[None]:
        """Accumulate, in as little memory as the options allow."""
        return self._accumulating(holds_whole=self.options.keep_gradients_sharded is False)

    @contextlib.contextmanager
    def _accumulating(self, holds_whole: bool) -> Iterator[None]:
        self.start()
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "sync", self.sync)
            if holds_whole:
                self.sync = Sync.NONE
                self._hold_gradients_back(stack)
            elif self.dims.replicate.size > 1 and self.sync is Sync.ALL and not self.unaveraged.has_been_used:
                self.sync = Sync.WITHIN_SHARDS
            yield

    def _hold_gradients_back(self, stack: contextlib.ExitStack) -> None:
        """Reduce nothing until `stack` closes, and keep gathered what the next pass would gather only to keep."""
        for unit in self.units:
            stack.enter_context(unit.fsdp.reduces.off())
            if not unit.fsdp.reshards_after_forward.is_on:
                stack.enter_context(unit.fsdp.reshards_after_backward.off())


def sharded_models(module: nn.Module) -> list[ShardedModel]:
    """The sharded models that have a unit in `module`."""
    return list(dict.fromkeys(unit.model for unit in map(unit_of, module.modules()) if unit))


def sharded_modules(module: nn.Module, root_only: bool = False) -> list[nn.Module]:
    """The modules in `module` that are sharded as units, parents first. `root_only` gives the outermost ones."""
    units = list(filter(torch_compat.is_fully_sharded, module.modules()))
    if not root_only:
        return units
    nested = {inner for unit in units for inner in unit.modules() if inner is not unit}
    return [unit for unit in units if unit not in nested]
