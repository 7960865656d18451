"""One module that FSDP2 gathers and reduces as a whole.

Note [Shards outside]
FSDP2 leaves gathered copies on a module for as long as it keeps them, so that `parameters()` yields temporaries, which
an optimizer, `zero_grad` or `requires_grad_` would act on in vain. Here a module holds them only while it computes.

Note [Other ways back in]
FSDP2 gathers for a backward pass when that reaches the unit's output, and any other way in would read freed memory. So
we also watch tensors that were left on the unit's modules or inside plain objects, copy an output that is a view (an
edit in place would drop its hook), and keep a unit gathered whose layers have hooks, which may have kept anything.

Note [Second-order passes]
A backward pass with `create_graph` builds a graph that reads the weights, and that FSDP2 has no hooks in. A unit that
has seen one stays gathered until its shards change, and reduces only when a backward pass ends.

Note [No buffers on one host]
FSDP2 packs a unit into one buffer for each collective, and fetches ahead. Through shared memory that only costs copies
and memory, so there we move each parameter and gradient between its own place and the segment, when it is needed.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import Group
from lightning_lockstep.compression.int8 import Scattered
from lightning_lockstep.context import Mesh, ParallelContext
from lightning_lockstep.control import Call
from lightning_lockstep.replication.outputs import graph_tensors
from lightning_lockstep.replication.usage import Usage
from lightning_lockstep.sharding.gathered import Copies
from lightning_lockstep.sharding.gathers import AllGather, Source
from lightning_lockstep.sharding.held_back import Placeholders
from lightning_lockstep.sharding.tensors.gathering import ParameterService
from lightning_lockstep.sharding.tensors.sharded import mark_sharded
from lightning_lockstep.sharding.traffic import Reducer, ReduceScatter

_ATTRIBUTE = "_lockstep_unit"
_FORWARD_PREFETCH = 2
UNITS_ADVICE = (
    "All ranks must run the same sharded units in training. If some ranks skip a module, pass an auto_wrap_policy that "
    "picks a module around it instead; auto_wrap_policy=set() makes one unit of the whole model. To skip a batch, "
    "return None after the forward pass."
)


def unit_of(module: nn.Module) -> "Unit | None":
    return vars(module).get(_ATTRIBUTE)


def outside_inner_units(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not torch_compat.is_fully_sharded(child):
            yield from outside_inner_units(child)


@dataclass
class Backward:
    """A model's backward pass. `used` has the names that any rank has a gradient for, once the ranks have agreed."""

    used_here: set[str] = field(default_factory=set)
    used: set[str] | None = None
    builds_graph: bool = False
    is_ending: bool = False


class _BeforePass(NamedTuple):
    """A pass without gradients leaves a unit as it was. One rank may make it alone, and all must gather alike after."""

    was_gathered: bool = False  # or fetched ahead by a pass with gradients
    edits_at_gather: int = 0
    handled_exception: BaseException | None = None


class Model(Protocol):
    """What a unit needs of the model that it is part of."""

    context: ParallelContext
    mesh: Mesh
    reducer: Reducer
    usage: Usage
    backward: Backward
    spare_memory: torch_compat.SpareMemory
    prefetches_forward: bool

    def start(self) -> None: ...
    def before_forward(self, unit: "Unit") -> None: ...
    def order_gather_after_edits(self, unit: "Unit") -> None: ...
    def announce_in_backward(self, name: str) -> None: ...
    def end_backward(self, reduce_the_rest: Callable[[], None]) -> None: ...
    def abandon_backward(self) -> None: ...
    def free_gathered(self) -> None: ...


class Unit:
    model: Model
    all_gather: AllGather

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.fsdp = torch_compat.FsdpUnit(module)
        self.label, self.number = "", -1
        self.services: list[ParameterService] = []
        self.successor: Unit | None = None
        self._placeholders = Placeholders(self.fsdp)
        self._is_second_order = False
        self._depth = 0
        self._shows_gathered = self._suspended = self._gather_is_due = self._is_gathered_for_training = False
        self._before_pass = _BeforePass()
        self._copies = Copies()
        self._edits_at_gather = 0
        self._layers: list[nn.Module] = []
        vars(module)[_ATTRIBUTE] = self
        module.register_forward_pre_hook(self._before_forward, prepend=True)
        module.register_forward_hook(self._before_resharding, prepend=True)
        module.register_forward_hook(self._after_forward, always_call=True)
        self.fsdp.around_end_of_backward(lambda finish: self.model.end_backward(finish))
        if self.fsdp.parameters:
            self.fsdp.around(
                gather=self._gather,
                finish_gather=self._finish_gather,
                leave=self._leave,
                note_order=_note_order,
                reduce=self._reduce,
            )
            self._mesh = cast(Any, self.fsdp.parameters[0]).device_mesh
            self._process_group = self._mesh.get_group(self._mesh.ndim - 1)

    def join(self, model: Model, path: str, names: Mapping[int, str], quantises: bool) -> None:
        """Become part of `model`, whose parameters have `names` by their id."""
        self.model, self._job = model, model.context.job
        self._layers = list(outside_inner_units(self.module))
        self.label = f"{path or 'the root'} ({type(self.module).__name__.removeprefix('FSDP')})"
        self.services = [ParameterService(mark_sharded(p), names[id(p)], self) for p in self.fsdp.parameters]
        self._names = [service.name for service in self.services]
        self._replay: Callable[[], None] | None = None
        if not self.services:
            return
        self._plug_in_gather(model.mesh.secondary, quantises)
        self._layout = [
            Scattered(name, torch_compat.local_tensor(parameter).shape, padded, parameter.shape)
            for name, parameter, padded in zip(
                self._names, self.fsdp.parameters, self.fsdp.padded_numels(), strict=True
            )
        ]
        self.fsdp.controls.set_custom_reduce_scatter(ReduceScatter(model.reducer))
        if self._group.overlaps:  # with one gather under way, a network idles until the next is asked for
            self.fsdp.fetch_two_ahead_in_backward()
        self._has_replicas = model.mesh.replicas is not None and self._mesh.size() < model.context.world.size
        if self._has_replicas:
            self.fsdp.controls.set_all_reduce_hook(model.reducer.all_reduce)

    def _plug_in_gather(self, secondary: dist.ProcessGroup | None, quantises: bool) -> None:
        """What was asked for when the unit was sharded on its own still holds."""
        if (before := vars(self).get("all_gather")) is not None:
            secondary, quantises = secondary or before.secondary_group, quantises or before.quantises
        is_on_mesh = self._process_group.size() == self.model.mesh.shards.size()
        if (secondary is not None or quantises) and not (self.fsdp.is_ordinary and is_on_mesh):
            raise ValueError(
                f"{'weight_compression' if quantises else 'reshard_after_forward'} cannot serve {self.label}, which "
                "fully_shard has laid out in a way of its own. Leave the sharding to lockstep, or the option out."
            )
        self.all_gather = AllGather(self.model.context, self.fsdp, self._process_group, secondary, quantises)
        self.fsdp.controls.set_custom_all_gather(self.all_gather)

    def serve(self) -> None:
        self.model.start()
        if self.gathers_directly:
            shards, group = self.fsdp.gather_inputs(), self._group
            group.all_gather_each([shard.new_empty(group.size * len(shard)) for shard in shards], shards)
        else:
            self.all_gather.serve()

    def free_gathered(self) -> None:
        """For when the shards have changed, or a pass is over without its backward."""
        if self.services:
            self.all_gather.wait()
            self.all_gather.drop_secondary()
        self.fsdp.free_gathered()
        self._shows_gathered = False

    @property
    def is_running(self) -> bool:
        return self._depth > 0

    @contextlib.contextmanager
    def suspended(self, changes_shards: bool) -> Iterator[None]:
        """Leave the module's parameters to the caller. A forward pass uses whatever it finds there."""
        was_suspended, showed_gathered = self._suspended, self._shows_gathered
        self._show_shards()
        if changes_shards:
            self._job.before_edit()
        self._suspended = True
        try:
            with self.fsdp.ignoring_module_parameters():
                yield
        finally:
            self._suspended = was_suspended
            if changes_shards and not was_suspended:
                self._job.note_edit()  # a gather in between has not waited for the last of them
                self.free_gathered()
            if showed_gathered:
                self.fsdp.controls.unshard()

    def drop_unseen_gradients(self) -> None:
        if self.services and self.fsdp.was_ever_gathered:
            self._placeholders.drop_others()

    def unreduced(self) -> list[str]:
        """The parameters whose gradients have not been reduced: so far in this pass, or under no-sync."""
        has_run = self.services and self.fsdp.was_ever_gathered
        return list(compress(self._names, self.fsdp.has_gradients())) if has_run else []

    def successors(self) -> list["Unit"]:
        """Those that are fetched while this one runs, in the order of the last forward pass."""
        ahead: list[Unit] = []
        unit = self.successor
        while unit is not None and len(ahead) < _FORWARD_PREFETCH:
            ahead.append(unit)
            unit = unit.successor
        return ahead

    @property
    def gathers_directly(self) -> bool:
        return self._is_direct and self.all_gather.is_plain

    @property
    def _group(self) -> Group:
        return self._job.control.world.group(self.model.context.device, self._process_group)

    @property
    def _is_direct(self) -> bool:
        """See Note [No buffers on one host]."""
        return self._group.shares_memory and self.fsdp.is_ordinary

    @torch_compat.never_compiled
    def _before_forward(self, module: nn.Module, args: Any) -> None:
        if torch_compat.in_backward():  # recomputation
            return
        if self._depth == 0:
            if self.fsdp.backward_is_unfinished:  # it raised, and the user's loop went on
                self.model.abandon_backward()
            was_gathered = self.fsdp.is_gathered or (self._is_gathered_for_training and not self.fsdp.needs_gather)
            self._before_pass = _BeforePass(was_gathered, self._edits_at_gather, sys.exc_info()[1])
            if not self._suspended and not self._shows_gathered:
                self._check_shards()
        self._depth += 1
        self.model.before_forward(self)
        if self.model.prefetches_forward:
            ahead = self.successors() if torch.is_grad_enabled() else []
            self.fsdp.controls.set_modules_to_forward_prefetch([unit.fsdp.controls for unit in ahead])

    def _check_shards(self) -> None:
        if (index := self.fsdp.replaced_parameter()) is not None:
            raise RuntimeError(
                f"{self.services[index].name} was replaced or converted after the model was sharded, which gathering "
                "would undo. Copy new values into it, with copy_ or load_state_dict, or change it before set-up."
            )
        if self.services and not self.fsdp.needs_gather and self._edits_at_gather != self._job.edits:
            self.free_gathered()

    @torch_compat.never_compiled
    def _before_resharding(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch_compat.in_backward() or not self._shows_gathered:
            return None
        if self._copies.carry_over():
            self.all_gather.follow_edit()
        if not torch.is_grad_enabled():
            return None
        # See Note [Other ways back in].
        if any(map(torch_compat.has_forward_hooks, self._layers[1:])):
            self.fsdp.keep_gathered_after_forward()
        if isinstance(output, Tensor) and torch_compat.is_view(output) and self.fsdp.reshards_after_forward:
            output = output.clone()
        kept = [value for layer in self._layers for value in vars(layer).values() if isinstance(value, Tensor)]
        self.fsdp.gather_before_backward_of(list(graph_tensors([kept, () if isinstance(output, Tensor) else output])))
        return output

    @torch_compat.never_compiled
    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch_compat.in_backward() or self._depth == 0:
            return
        self._depth -= 1
        if self._depth > 0 or self._suspended:
            return
        if raised := sys.exc_info()[1] is not self._before_pass.handled_exception:
            self.fsdp.forget_pass()
        if raised or not (torch.is_grad_enabled() or self._before_pass.was_gathered):
            self.fsdp.free_gathered()
        if not torch.is_grad_enabled():
            self._edits_at_gather = self._before_pass.edits_at_gather
        self._show_shards()

    def _show_shards(self) -> None:
        """See Note [Shards outside]."""
        if self._shows_gathered and self.fsdp.is_gathered:
            self.fsdp.show_shards()
        self._shows_gathered = False

    def _gather(self, gather: Callable[..., None], async_op: bool = False) -> None:
        if self._suspended or not self.fsdp.needs_gather:
            return
        self._gather_is_due, self._edits_at_gather = self.gathers_directly, self._job.edits
        self._is_gathered_for_training = torch.is_grad_enabled()
        if not self._gather_is_due:
            self._announce_gather(self.all_gather.choose_source())
            self.model.order_gather_after_edits(self)
            with _outside_inference_mode():
                gather(async_op)
            if self.model.context.device.type != "cpu":
                self._job.being_gathered.add(self.fsdp)

    def _announce_gather(self, source: Source = Source.SHARDS) -> None:
        context = self.model.context
        if not context.safeguards.match_calls or self._process_group.size() == 1:
            return
        if source is Source.EARLY:  # nothing is left to send, but all ranks must use it
            context.control.announce(Call(f"gathering {self.label} ahead of time", replay=_nothing), UNITS_ADVICE)
            return
        if torch_compat.in_backward():
            origin = " from its secondary shards" if source is Source.SECONDARY else ""
            self.model.announce_in_backward(f"gathering {self.label}{origin} for the backward pass")
            return
        if self._replay is None and context.control.log.learns:
            self._replay = functools.partial(_replay, weakref.ref(self), self.all_gather.blank_service())
        alone = not torch.is_grad_enabled()
        call = Call(f"gathering {self.label}{' without gradients' * alone}", self.number, alone, self._replay)
        context.control.announce(call, UNITS_ADVICE)

    def _finish_gather(self, finish: Callable[[], None]) -> None:
        if self._suspended:
            return
        self.all_gather.wait()
        was_gathered = self.fsdp.is_gathered
        is_due, self._gather_is_due = self._gather_is_due and self.fsdp.needs_gather, False
        if is_due:
            self._announce_gather()
        with _outside_inference_mode(), torch_compat.without_subclass_hooks():
            if is_due:
                self.fsdp.gather_with(self._group.all_gather_each, self._group.size, self.model.spare_memory)
            finish()
            if was_gathered and not self._shows_gathered:
                self.fsdp.show_gathered()
            self._shows_gathered = self.fsdp.is_gathered
            if self._shows_gathered and not (was_gathered and self._depth > 1):
                self._copies.note(self.services, self.fsdp.gathered_parameters)
        if is_due:
            self._edits_at_gather = self._job.edits
        if torch.is_grad_enabled() and self.fsdp.awaits_backward and torch_compat.in_backward():
            self.model.backward.builds_graph = self._is_second_order = True

    def _leave(self, reshard: Callable[..., Any], module: nn.Module, args: Any, output: Any) -> Any:
        """A unit can call itself, as a step calls `self(x)`. FSDP2 would end its forward pass with the inner call."""
        if self._depth > 1:
            return output
        with torch_compat.without_subclass_hooks():
            is_borrowed = self._before_pass.was_gathered and self._is_gathered_for_training
            if is_borrowed and not (_awaits_backward() or torch_compat.in_backward()):
                with self.fsdp.staying_gathered():
                    return reshard(module, args, output)
            if not self.all_gather.is_plain and self._shows_gathered and _awaits_backward():
                self.all_gather.keep_secondary()
            return reshard(module, args, output)

    def _reduce(self, reduce: Callable[[], None], *unused: Any) -> None:
        if self._suspended:
            return
        if self._is_second_order:  # see Note [Second-order passes]
            self.fsdp.keep_gathered_after_forward()
            self.fsdp.controls.set_reshard_after_backward(False, recurse=False)
            if not self.model.backward.is_ending:
                return
        ran = self.fsdp.was_ever_gathered
        present = self.fsdp.has_gradients() if ran else [False] * len(self.services)
        if self.model.backward.builds_graph:
            self._placeholders.place(present)
            if not self.is_running:
                self._show_shards()
            return
        reduces = self.fsdp.sync_settings[0]
        if reduces:
            self._placeholders.remove(self._job.has_outside_gradients)
        else:
            self._placeholders.place(present)
        with torch_compat.without_subclass_hooks():
            if reduces and (any(present) or any(parameter.requires_grad for parameter in self.fsdp.parameters)):
                self._prepare_reduction(present)
        if self.fsdp.was_ever_gathered:
            # FSDP2's own reads of the shards are cheaper so. The user's hooks must see them as whole tensors.
            has_hooks = self.fsdp.has_accumulation_hooks
            with contextlib.nullcontext() if has_hooks else torch_compat.without_subclass_hooks():
                reduce()
        if self.is_running:  # a backward pass from inside the forward pass
            self.fsdp.controls.unshard()
        else:
            self._show_shards()

    def _choose_gradients(self, present: list[bool]) -> list[bool]:
        """All ranks must reduce the same ones. See Note [Unused parameters]."""
        model, backward = self.model, self.model.backward
        if not model.context.safeguards.match_calls:
            return present
        if backward.used is not None:
            return [name in backward.used for name in self._names]
        wanted = [has or parameter.requires_grad for has, parameter in zip(present, self.fsdp.parameters, strict=True)]
        model.announce_in_backward(f"reducing the {sum(wanted)} gradients of {self.label}")
        backward.used_here.update(compress(self._names, present))
        if self.fsdp.has_accumulation_hooks:  # they would see zeros that are taken back later
            used, _ = model.usage.agree(
                model.context.control, f"reducing {self.label}", compress(self._names, present), direct=True
            )
            return [name in used for name in self._names]
        if wanted != present:
            model.usage.before_zeros(name for name in compress(self._names, wanted) if name not in backward.used_here)
        return wanted

    def _prepare_reduction(self, present: list[bool]) -> None:
        wanted, reducer = self._choose_gradients(present), self.model.reducer
        if not any(wanted):
            return
        if not self.fsdp.was_ever_gathered:  # only another replica ran this unit
            self.fsdp.controls.unshard()
        self.fsdp.prepare_gradients(wanted)
        parameters = list(compress(self.fsdp.parameters, wanted))
        fsdp_reads_result = (
            self.fsdp.touches_reduced_gradients
            or self._mesh.ndim > 1
            or self._job.has_outside_gradients
            or any(parameter.grad is not None for parameter in parameters)
        )
        reducer.prepare(list(compress(self._layout, wanted)), in_background=not fsdp_reads_result)
        if self._is_direct and self.fsdp.reduces_plainly and not reducer.averager.compresses_scatters:
            reducer.reduce_directly(parameters, self.fsdp.take_gradients(), self._group, self._has_replicas)


def _replay(unit: "weakref.ref[Unit]", serve_blank: Callable[[], None]) -> None:
    """A schedule must not keep a model alive. One rank may collect it sooner than another, and then sends a blank."""
    if (alive := unit()) is not None:
        alive.serve()
    else:
        serve_blank()


def _nothing() -> None:
    pass


def _awaits_backward() -> bool:
    """Whether a backward pass may follow this forward pass. Reentrant checkpointing runs one without gradients."""
    return not torch_compat.in_backward() and (torch.is_grad_enabled() or torch_compat.in_autograd_function())


def _note_order(note: Callable[[], None]) -> None:
    """A backward pass fetches ahead in this order, so a pass that one rank may make alone must stay out of it."""
    if torch.is_grad_enabled() or torch_compat.in_autograd_function():
        note()


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """FSDP2 keeps the tensors of its first gather for good, and training could not use inference tensors."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield
