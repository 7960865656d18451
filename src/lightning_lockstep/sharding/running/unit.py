"""One module that FSDP2 gathers and reduces as a whole: its state, and what happens around its forward pass.

Our two forward hooks stand where FSDP2's stood, and call those.

Note [Lone passes]
One rank may run a unit alone, without gradients. All ranks must make the same gathers afterwards, so such a pass
leaves the unit as it found it: sharded, or gathered with weights that count as no newer than they were.
"""

import contextlib
import enum
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lightning_lockstep import torch_compat
from lightning_lockstep.replication.outputs import graph_tensors
from lightning_lockstep.replication.usage import trainable
from lightning_lockstep.sharding.running.calls import Purpose, UnitCall
from lightning_lockstep.sharding.running.exits import detach_from_weights, watch_outputs
from lightning_lockstep.sharding.running.gathering import AllGather
from lightning_lockstep.sharding.running.held_back import HeldBack
from lightning_lockstep.sharding.running.reducing import Reduction
from lightning_lockstep.sharding.running.weights import Weights
from lightning_lockstep.sharding.tensors.gathering import ParameterService
from lightning_lockstep.sharding.tensors.sharded import mark_sharded
from lightning_lockstep.torch_compat import local_tensor

if TYPE_CHECKING:
    from lightning_lockstep.sharding.model import ShardedModel

T = TypeVar("T")

_ATTRIBUTE = "_lockstep_unit"


def unit_of(module: nn.Module) -> "Unit | None":
    return vars(module).get(_ATTRIBUTE)


def outside_inner_units(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not torch_compat.is_fully_sharded(child):
            yield from outside_inner_units(child)


class UnitState(enum.Enum):
    SHARDED = enum.auto()  # The modules hold shards, and nothing is gathered.
    FETCHING = enum.auto()  # The modules hold shards, and a gather has been begun ahead.
    COMPUTING = enum.auto()  # The modules hold the gathered copies, for a forward or a backward pass.
    CACHED = enum.auto()  # The modules hold shards, and the gathered copies are kept for a later pass.
    SUMMONED = enum.auto()  # The modules' parameters belong to `summon_full_params`, and nothing is gathered.


class Unit:
    """`modules` are several only if the user has given `fully_shard` a list."""

    model: "ShardedModel"
    all_gather: AllGather
    reduction: Reduction

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = modules
        self.fsdp = torch_compat.FsdpUnit(modules[0])
        self.state = UnitState.SHARDED
        self.label = ""
        self.number = -1
        self.weights = Weights(modules, [mark_sharded(shard) for shard in self.fsdp.parameters])
        self.is_ordinary = all(map(_is_cut_by_rows, self.weights.shards))
        self.held_back = HeldBack(self.weights, [policy.reduce_dtype for policy in self.fsdp.parameter_policies()])
        self._edits_at_gather = 0
        self._pin: contextlib.ExitStack | None = None
        self._training_shard: nn.Parameter | None = None
        self._fsdps_hooks = {}
        for module in modules:
            vars(module)[_ATTRIBUTE] = self
            hooks = torch_compat.take_place_of_fsdps_hooks(module, self._before_forward, self._after_forward)
            self._fsdps_hooks[module] = hooks

    def join(self, model: "ShardedModel", path: str, names: Mapping[int, str]) -> None:
        """Become part of `model`, whose parameters have `names` by their id."""
        self.model = model
        self.label = f"{path or 'the root'} ({type(self.modules[0]).__name__.removeprefix('FSDP')})"
        self.weights.name([ParameterService(cast(DTensor, p), names[id(p)], self) for p in self.weights.shards])
        if not self.weights.shards:
            return
        self.device_mesh: DeviceMesh = cast(DTensor, self.weights.shards[0]).device_mesh
        self.shard_group: dist.ProcessGroup = self.device_mesh.get_group(self.device_mesh.ndim - 1)
        self._plug_in_gather()
        self.reduction = Reduction(self, self.held_back)

    def _plug_in_gather(self) -> None:
        """What was asked for when the unit was sharded on its own still holds."""
        secondary, quantises = self.model.mesh.secondary, self.model.options.weight_compression is not None
        if (before := vars(self).get("all_gather")) is not None:
            secondary = secondary or before.secondary_group
            quantises = quantises or before.quantises
        is_on_mesh = self.shard_group.size() == self.model.mesh.shards.size()
        if (secondary is not None or quantises) and not (self.is_ordinary and is_on_mesh):
            raise ValueError(
                f"{'weight_compression' if quantises else 'reshard_after_forward'} cannot serve {self.label}, which "
                "fully_shard has laid out in a way of its own. Leave the sharding to lockstep, or the option out."
            )
        self.all_gather = AllGather(self, secondary, quantises)
        self.fsdp.controls.set_custom_all_gather(self.all_gather)

    @property
    def is_running(self) -> bool:
        """Whether it is inside its forward pass."""
        return self.model.calls.is_running(self)

    @property
    def needs_gather(self) -> bool:
        is_at_rest = self.state in (UnitState.SHARDED, UnitState.CACHED)  # `state_dict` reshards without telling us
        return is_at_rest and bool(self.weights.shards) and not self.fsdp.is_gathered

    def serve(self) -> None:
        self.all_gather.serve()

    def note_gather(self) -> None:
        """FSDP2 has begun to gather the unit."""
        self._edits_at_gather = self.model.context.job.edits
        if self.needs_gather and self.model.is_training:
            self.state = UnitState.FETCHING

    def gather(self) -> None:
        """Gather now, on the current stream, and put the copies on the modules."""
        if not self.weights.shards:
            return
        self.state = UnitState.COMPUTING
        # FSDP2 also notes anew which dtype trains, and must not forget it while the unit is frozen.
        training = [] if self._training_shard is None else [self._training_shard]
        with _outside_inference_mode(), torch_compat.without_subclass_hooks(), trainable(training):
            self.fsdp.controls.unshard()
        self.weights.show_copies()
        self.weights.match_trainability()

    def let_train(self, shards: Sequence[nn.Parameter]) -> None:
        """Get ready to reduce these. FSDP2 fixes its dtypes at the first pass, when they may have been frozen."""
        if len({shard.dtype for shard in shards}) > 1:
            raise RuntimeError(
                "Parameters of another dtype were unfrozen in a sharded unit, and a unit trains one dtype only. "
                "Unfreeze them before the model is set up, or give their module a unit of its own in auto_wrap_policy."
            )
        if self._training_shard is None or self._training_shard.dtype != shards[0].dtype:
            self._training_shard = shards[0]
            self.gather()

    def _begin_computing(self) -> None:
        self.state = UnitState.COMPUTING
        if self.is_ordinary and not self.fsdp.is_gathered:
            self.model.spare_weights.give_to(self.weights)

    @contextlib.contextmanager
    def resharding(self, setting: torch_compat.Switch) -> Iterator[None]:
        """Inside, FSDP2 frees the gathered weights if the `setting` is on. Their memory then goes to the next unit."""
        frees = self.is_ordinary and setting.is_on and self.fsdp.is_gathered
        if frees:
            self.model.spare_weights.take_from(self.weights)
        try:
            yield
        finally:
            if frees and self.fsdp.is_gathered:
                self.model.spare_weights.give_to(self.weights)

    def settle(self) -> None:
        """FSDP2 has ended a pass, and may have kept the copies. See Note [Shards outside]."""
        if self.state not in (UnitState.COMPUTING, UnitState.CACHED) or self.is_running:
            return
        if self.fsdp.is_gathered:
            self.weights.show_shards()
            self.state = UnitState.CACHED
        else:
            self.state = UnitState.SHARDED

    def free_gathered(self) -> None:
        """Drop the gathered weights, and any that were fetched ahead."""
        if self.state is UnitState.SUMMONED or not self.weights.shards:
            return
        if self.state is UnitState.FETCHING:  # FSDP2 has no call that drops a gather
            self.gather()
        self.all_gather.drop_secondary()
        if self.fsdp.is_gathered:
            self.fsdp.reshard()
        self.state = UnitState.SHARDED

    def after_reset(self) -> None:
        """FSDP2 has left all passes, and has dropped what it had fetched ahead."""
        if self.state is UnitState.FETCHING:
            self.state = UnitState.SHARDED
        self.settle()

    def drop_prefetch(self) -> None:
        if self.state is UnitState.FETCHING:
            self.free_gathered()

    @property
    def is_pinned(self) -> bool:
        return self._pin is not None

    def pin(self) -> None:
        """Stay gathered until `unpin`. See Note [Second-order passes]."""
        if self._pin is None:
            self._pin = contextlib.ExitStack()
            self._pin.enter_context(self.fsdp.reshards_after_forward.off())
            self._pin.enter_context(self.fsdp.reshards_after_backward.off())

    def unpin(self) -> None:
        pin, self._pin = self._pin, None
        if pin is not None:
            pin.close()

    def begin_backward(self, ahead: Iterable["Unit"]) -> None:
        """Have FSDP2 gather the unit for its backward pass, and then fetch those `ahead`."""
        self.model.streams.before_gathers()
        self.fsdp.prefetch_in_backward([unit.fsdp for unit in ahead if unit.needs_gather])
        self._begin_computing()
        with torch_compat.without_subclass_hooks():
            self.fsdp.begin_backward()
        if self.fsdp.is_gathered:
            self.weights.show_copies()

    @contextlib.contextmanager
    def summoned(self, changes_shards: bool) -> Iterator[None]:
        """Leave the modules' parameters to the caller. A forward pass uses whatever it finds there."""
        job = self.model.context.job
        with contextlib.ExitStack() as stack:
            if self.state is not UnitState.SUMMONED:
                self._carry_edits_over()
                self.free_gathered()
                self.state = UnitState.SUMMONED
                stack.callback(self._end_summons)
                for module in self.modules:  # or FSDP2 would take them over after `load_state_dict` or `to`
                    stack.enter_context(torch_compat.loading_unseen_by_fsdp(outside_inner_units(module)))
                    stack.enter_context(torch_compat.in_original_class(module))
            if changes_shards:
                job.before_edit()
                stack.callback(job.note_edit)  # a gather in between has not waited for the last of them
            yield

    def _end_summons(self) -> None:
        self.state = UnitState.SHARDED
        if self.is_running or self.is_pinned:
            self.resume()

    def resume(self) -> None:
        """Gather again what had to be freed in the middle of a pass."""
        self.gather()
        self.weights.watch_for_edits()
        self.settle()

    @torch_compat.never_compiled
    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        model, purpose = self.model, Purpose.now()
        is_outermost, is_nested = not model.calls.running, self.is_running
        if purpose is not Purpose.RECOMPUTATION and model.backward.is_unfinished:
            model.abandon_backward()  # it raised, and the user's loop went on
        call = model.calls.begin(self, purpose)
        if purpose is not Purpose.RECOMPUTATION:
            model.before_forward(call)

        if self.state is UnitState.SUMMONED:
            return self._to_own_device((args, kwargs)) if is_outermost else (args, kwargs)
        if is_nested:  # as a step calls `self(x)`. FSDP2 is not told, as it would end its pass with the inner call.
            if self.weights.shards and not self.fsdp.is_gathered:
                self.resume()
            policy = self.fsdp.policy
            return _cast((args, kwargs), policy.param_dtype if policy.cast_forward_inputs else None)

        model.start()
        if self.weights.shards and purpose is not Purpose.RECOMPUTATION:
            self._check_weights(call)
        self._choose_prefetch(call)
        model.streams.before_gathers(fsdp_waits=is_outermost and purpose is not Purpose.RECOMPUTATION)
        self._begin_computing()
        with _outside_inference_mode():
            inputs: tuple[Any, Any] = self._fsdps_hooks[module].before(module, args, kwargs)
        if self.fsdp.is_gathered:
            self.weights.show_copies()
        else:
            self.gather()
        self.weights.watch_for_edits()
        if torch.is_grad_enabled():
            self._find_entry(call, inputs)
        return inputs

    def _find_entry(self, call: UnitCall, inputs: Any) -> None:
        """FSDP2 has put one node on all inputs that need a gradient, if there are any."""
        for tensor in graph_tensors(inputs):
            node: Any = tensor.grad_fn
            if self.fsdp.is_reducing_node(node) and _ATTRIBUTE not in node.metadata:
                node.metadata[_ATTRIBUTE] = True  # an input may come straight from an earlier call's entry
                call.entry = weakref.ref(node)
                self.model.backward.watch_entry(call, node)
                return

    def _check_weights(self, call: UnitCall) -> None:
        """Refuse weights that were replaced, and drop gathered ones that are stale."""
        edits = self.model.context.job.edits
        if self.fsdp.is_gathered:
            self.weights.find_copies()  # the user may have called `unshard`
        self.weights.check_in_place()
        if not self.needs_gather:
            call.edits_of_found_weights = self._edits_at_gather
            if self._edits_at_gather != edits:
                self.free_gathered()
        self._edits_at_gather = edits

    def _choose_prefetch(self, call: UnitCall) -> None:
        if not self.model.prefetches_forward:
            return
        ahead = []
        if call.purpose is Purpose.TRAINING and self.weights.shards:
            ahead = self.model.calls.learn_order(self, is_root=self is self.model.units[0])
        self.fsdp.prefetch_in_forward([unit.fsdp for unit in ahead if unit.needs_gather])

    @torch_compat.never_compiled
    def _after_forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        """It also runs when the pass raises, with None for the output."""
        running = self.model.calls.running
        if not running or running[-1].unit is not self:  # an earlier hook raised
            return None
        call = self.model.calls.end()
        if self.state is UnitState.SUMMONED:
            return None
        try:
            if call.purpose is not Purpose.RECOMPUTATION:
                self._carry_edits_over()
            output = detach_from_weights(output)
            if call.purpose is Purpose.TRAINING:
                watch_outputs(call, output)
            self.model.after_forward(call)
        finally:
            if self.is_running:
                output = _cast(output, self.fsdp.policy.output_dtype)
            else:
                output = self._end_fsdps_pass(call, module, args, output)
        if call.purpose is Purpose.RECOMPUTATION:
            self.model.backward.after_recomputation(self)
        return output

    def _end_fsdps_pass(self, call: UnitCall, module: nn.Module, args: Any, output: Any) -> Any:
        purpose, found = call.purpose, call.edits_of_found_weights
        if purpose in (Purpose.TRAINING, Purpose.REENTRANT) and self.fsdp.is_gathered:
            self.all_gather.keep_secondary()
        is_borrowed = purpose is Purpose.INFERENCE and found is not None  # see Note [Lone passes]
        # FSDP2 would hook the output once more. It is shown it only to cast it, or to follow it through `torch.func`.
        needs_output = self.fsdp.policy.output_dtype is not None or torch_compat.in_function_transform()
        reshards = self.fsdp.reshards_after_forward
        with reshards.off() if is_borrowed else self.resharding(reshards):
            replaced = self._fsdps_hooks[module].after(module, args, output if needs_output else None)
        if not call.has_gradients:
            if found is not None:
                self._edits_at_gather = found
            elif self.fsdp.is_gathered:
                self.fsdp.reshard()
        if purpose is not Purpose.RECOMPUTATION:
            self.settle()
        return output if replaced is None else replaced

    def _carry_edits_over(self) -> None:
        if self.state is not UnitState.COMPUTING or not (self.weights.copies and self.fsdp.is_gathered):
            return
        if self.weights.carry_edits_over(self.all_gather.rounded):
            self.all_gather.follow_edit()

    def _to_own_device(self, inputs: T) -> T:
        """As FSDP2 does where a forward pass begins. Summoned parameters may lie on the CPU."""
        device = next((p.device for p in self.modules[0].parameters()), self.model.context.device)
        return torch_compat.map_tensors(lambda tensor: tensor.to(device), inputs)


def _cast(value: T, dtype: torch.dtype | None) -> T:
    if dtype is None:
        return value
    return torch_compat.map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def _is_cut_by_rows(shard: Tensor) -> bool:
    """Whether it is an ordinary tensor, cut along its first dimension over one group."""
    return type(local_tensor(shard)) is Tensor and cast(DTensor, shard).placements == (Shard(0),)


def _outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """FSDP2 keeps the tensors of its first gather for good, and training could not use inference tensors."""
    stack = contextlib.ExitStack()
    if torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
    return stack
