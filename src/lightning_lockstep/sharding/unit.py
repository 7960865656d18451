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
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.agreement.meeting import meet, request, used_anywhere
from lightning_lockstep.comm import Group, current_world
from lightning_lockstep.replication.outputs import graph_tensors
from lightning_lockstep.sharding.gathered import Copies
from lightning_lockstep.sharding.stand_ins import StandIns
from lightning_lockstep.sharding.tensor import ParameterService, ShardedTensor, mark_sharded
from lightning_lockstep.sharding.traffic import AllGather, ReduceScatter, gather_group
from lightning_lockstep.torch_compat import local_tensor

if TYPE_CHECKING:
    from lightning_lockstep.sharding.model import ShardedModel

_ATTRIBUTE = "_lockstep_unit"
_FORWARD_PREFETCH = 2
_ADVICE = (
    "All ranks must run the same sharded units in training. If some ranks skip a module, pass an auto_wrap_policy that "
    "picks a module around it instead; auto_wrap_policy=set() makes one unit of the whole model. To skip a batch, "
    "return None after the forward pass."
)


def unit_of(module: nn.Module) -> "Unit | None":
    return vars(module).get(_ATTRIBUTE)


def outside_inner_units(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from outside_inner_units(child)


class Unit:
    model: "ShardedModel"

    def __init__(self, module: nn.Module) -> None:
        self.module = cast(Any, module)
        self.fsdp = torch_compat.FsdpUnit(module)
        self.label, self.number = "", -1
        self.services: list[ParameterService] = []
        self.successor: Unit | None = None
        self._stand_ins = StandIns(self.fsdp)
        self._is_second_order = False
        self._depth = 0
        self._shows_gathered = self._was_gathered = self._suspended = self._gather_is_due = False
        self._handled: BaseException | None = None
        self._all_gather = AllGather()
        self._copies = Copies()
        self._writes_at_gather = 0
        self._layers: list[nn.Module] = []
        vars(module)[_ATTRIBUTE] = self
        vars(module)["__deepcopy__"] = self._deepcopy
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
            self.module.set_custom_all_gather(self._all_gather)
            self._process_group = self._mesh.get_group(self._mesh.ndim - 1)

    def join(self, model: "ShardedModel", path: str, names: Mapping[int, str]) -> None:
        """Become part of `model`, whose parameters have `names` by their id."""
        self.model = model
        self._layers = list(outside_inner_units(self.module))
        self.label = f"{path or 'the root'} ({type(self.module).__name__.removeprefix('FSDP')})"
        self.services = [ParameterService(mark_sharded(p), names[id(p)], self) for p in self.fsdp.parameters]
        if not self.services:
            return
        self.module.set_custom_reduce_scatter(ReduceScatter(model.reducer))
        self._has_replicas = model.mesh.replicas is not None and self._mesh.size() < current_world().size
        if self._has_replicas:
            self.module.set_all_reduce_hook(model.reducer.all_reduce)

    def serve(self) -> None:
        shards, group = self.fsdp.gather_inputs(), gather_group(self.model.mesh.device, self._process_group)
        if self._is_direct:
            group.all_gather_each([shard.new_empty(group.size * len(shard)) for shard in shards], shards)
            return
        is_mixed = len({shard.dtype for shard in shards}) > 1
        packed = torch.cat([shard.view(torch.uint8) if is_mixed else shard for shard in shards])
        group.all_gather(packed.new_empty(group.size * len(packed)), packed)

    def free_gathered(self) -> None:
        """For when the shards have changed, or a pass is over without its backward."""
        self._all_gather.wait()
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
            ShardedTensor.before_write()
        self._suspended = True
        try:
            with self.fsdp.ignoring_module_parameters():
                yield
        finally:
            self._suspended = was_suspended
            if changes_shards and not was_suspended:
                ShardedTensor.writes += 1  # a gather in between has not waited for the last of them
                self.free_gathered()
            if showed_gathered:
                self.module.unshard()

    def drop_unseen_gradients(self) -> None:
        if self.services and self.fsdp.was_ever_gathered:
            self._stand_ins.drop_others()

    def held_back(self) -> list[nn.Parameter]:
        """The parameters whose gradients wait for the end of no-sync."""
        return (
            list(compress(self.fsdp.parameters, self.fsdp.has_gradients()))
            if self.services and self.fsdp.was_ever_gathered
            else []
        )

    @property
    def _mesh(self) -> Any:
        parameter = self.fsdp.parameters[0]
        assert isinstance(parameter, DTensor)
        return parameter.device_mesh

    @property
    def _group(self) -> Group:
        return current_world().group(self.model.mesh.device, self._process_group)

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
            if not self._suspended and not self._shows_gathered:
                self._check_shards()
            self._was_gathered, self._handled = self.fsdp.is_gathered, sys.exc_info()[1]
        self._depth += 1
        self.model.before_forward(self)
        ahead: list[nn.Module] = []
        unit = self.successor
        while unit is not None and len(ahead) < _FORWARD_PREFETCH and torch.is_grad_enabled():
            ahead.append(unit.module)
            unit = unit.successor
        if self.model.prefetches_forward:
            self.module.set_modules_to_forward_prefetch(ahead)

    def _check_shards(self) -> None:
        if (index := self.fsdp.replaced_parameter()) is not None:
            raise RuntimeError(
                f"{self.services[index].name} was replaced or converted after the model was sharded, which gathering "
                "would undo. Copy new values into it, with copy_ or load_state_dict, or change it before set-up."
            )
        if self.services and not self.fsdp.needs_gather and self._writes_at_gather != ShardedTensor.writes:
            self.free_gathered()

    @torch_compat.never_compiled
    def _before_resharding(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch_compat.in_backward() or not self._shows_gathered:
            return None
        self._copies.carry_over()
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
        raised = sys.exc_info()[1] is not self._handled
        if raised:
            self.fsdp.forget_pass()
        if raised or not (torch.is_grad_enabled() or self._was_gathered):
            self.fsdp.free_gathered()
        self._show_shards()

    def _show_shards(self) -> None:
        """See Note [Shards outside]."""
        if self._shows_gathered and self.fsdp.is_gathered:
            self.fsdp.show_shards()
        self._shows_gathered = False

    def _gather(self, gather: Callable[..., None], async_op: bool = False) -> None:
        if self._suspended or not self.fsdp.needs_gather:
            return
        self._gather_is_due, self._writes_at_gather = self._is_direct, ShardedTensor.writes
        if not self._gather_is_due:
            self._meet_for_gather()
            self.model.order_gather_after_edits(self)
            with _outside_inference_mode():
                gather(async_op)
            if self.model.mesh.device.type != "cpu":
                ShardedTensor.being_gathered.add(self.fsdp)

    def _meet_for_gather(self) -> None:
        if self.model.safeguards.match_calls and self._process_group.size() > 1:
            if torch_compat.in_backward():
                meet(f"gathering {self.label} for the backward pass", advice=_ADVICE)
            elif torch.is_grad_enabled():
                meet(f"gathering {self.label}", advice=_ADVICE)
            else:
                request(f"gathering {self.label}", self.number)

    def _finish_gather(self, finish: Callable[[], None]) -> None:
        if self._suspended:
            return
        self._all_gather.wait()
        was_gathered = self.fsdp.is_gathered
        is_due, self._gather_is_due = self._gather_is_due and self.fsdp.needs_gather, False
        if is_due:
            self._meet_for_gather()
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
            self._writes_at_gather = ShardedTensor.writes
        if torch.is_grad_enabled() and self.fsdp.awaits_backward and torch_compat.in_backward():
            self.model.builds_graph = self._is_second_order = True

    def _leave(self, reshard: Callable[..., Any], module: nn.Module, args: Any, output: Any) -> Any:
        """A unit can call itself, as a step calls `self(x)`. FSDP2 would end its forward pass with the inner call."""
        return output if self._depth > 1 else reshard(module, args, output)

    def _reduce(self, reduce: Callable[[], None], *unused: Any) -> None:
        if self._suspended:
            return
        if self._is_second_order:  # see Note [Second-order passes]
            self.fsdp.keep_gathered_after_forward()
            self.module.set_reshard_after_backward(False, recurse=False)
            if not self.model.is_ending_backward:
                return
        ran = self.fsdp.was_ever_gathered
        present = self.fsdp.has_gradients() if ran else [False] * len(self.services)
        if self.model.builds_graph:
            self._stand_ins.place(present)
            if not self.is_running:
                self._show_shards()
            return
        reduces = self.fsdp.sync_settings[0]
        if reduces:
            self._stand_ins.remove()
        else:
            self._stand_ins.place(present)
        if reduces and (any(present) or any(parameter.requires_grad for parameter in self.fsdp.parameters)):
            with torch_compat.without_subclass_hooks():
                self._prepare_reduction(present)
        if self.fsdp.was_ever_gathered:
            reduce()
        if self.is_running:  # a backward pass from inside the forward pass
            self.module.unshard()
        else:
            self._show_shards()

    def _prepare_reduction(self, wanted: list[bool]) -> None:
        """All ranks reduce the gradients that any of them has. One that none has stays None."""
        if self.model.safeguards.match_calls:
            could = [
                has or parameter.requires_grad for has, parameter in zip(wanted, self.fsdp.parameters, strict=True)
            ]
            call = f"reducing the {sum(could)} gradients of {self.label}"
            answers = iter(used_anywhere(call, list(compress(wanted, could)), advice=_ADVICE))
            wanted = [is_candidate and next(answers) for is_candidate in could]
        if not any(wanted):
            return
        if not self.fsdp.was_ever_gathered:  # only another replica ran this unit
            self.module.unshard()
        self.fsdp.prepare_gradients(wanted)
        entries = list(compress(zip(self.services, self.fsdp.padded_numels(), strict=True), wanted))
        fsdp_reads_result = (
            self.fsdp.touches_reduced_gradients
            or self._mesh.ndim > 1
            or ShardedTensor.ever_differentiated
            or any(service.parameter.grad is not None for service, _ in entries)
        )
        layout = [(service.name, local_tensor(service.parameter).shape, padded) for service, padded in entries]
        reducer = self.model.reducer
        reducer.prepare(layout, in_background=not fsdp_reads_result)
        if self._is_direct and self.fsdp.reduces_plainly and not reducer.averager.compresses_scatters:
            parameters = [service.parameter for service, _ in entries]
            reducer.reduce_directly(parameters, self.fsdp.take_gradients(), self._group, self._has_replicas)

    def _deepcopy(self, memo: dict[int, Any]) -> nn.Module:
        """The copy has shards of its own, but no units: it gathers on demand."""
        return torch_compat.copy_without_fsdp(self.module, memo, Unit)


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
