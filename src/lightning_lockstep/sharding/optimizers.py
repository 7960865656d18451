"""Makes any optimizer work on sharded parameters. `global_hooks.py` runs `before_step` and `after_step` for each."""

import contextlib
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, optim

from lightning_lockstep import torch_compat
from lightning_lockstep.dims import BY_PLAN, Ranks
from lightning_lockstep.layout import TensorLayout, is_sharded, laid_out_like, own_part
from lightning_lockstep.optim import muon
from lightning_lockstep.optim.combined import CombinedOptimizer, parameters_of
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.living import living_models, stepping_optimizers
from lightning_lockstep.sharding.model import ShardedModel
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.sharding.tensors.gathering import ParameterService, service_of, whole_on_cpu
from lightning_lockstep.sharding.tensors.origins import note_kept, note_stepped, origin_of
from lightning_lockstep.sharding.tensors.readers import readers
from lightning_lockstep.sharding.tensors.sharded import mark_sharded
from lightning_lockstep.sharding.update_check import UpdateCheck
from lightning_lockstep.torch_compat import local_tensor

# These treat every value on its own, so they need not know that they see a shard. A subclass may not.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
)
# On an optimizer that has sharded parameters: its `_Adoption`.
_ADOPTED = "_lockstep_adopted"


@dataclass
class _Adoption:
    """What we keep on an optimizer that has sharded parameters."""

    update_check: UpdateCheck = field(default_factory=UpdateCheck)
    # How many of its parameters were sharded when its state was last laid out like them.
    sharded: int = 0


def adopt_optimizer(optimizer: optim.Optimizer) -> None:
    """Get an optimizer ready for sharded parameters, and shard the state that it has. Any other stays as it is."""
    if isinstance(optimizer, CombinedOptimizer):
        for part in optimizer.optimizers:
            adopt_optimizer(part)
        return
    sharded = sum(map(is_sharded, parameters_of(optimizer)))
    if not sharded:
        return
    if _ADOPTED not in vars(optimizer):
        _adopt(optimizer)
    adoption: _Adoption = vars(optimizer)[_ADOPTED]
    if adoption.sharded != sharded:
        adoption.sharded = sharded
        _lay_state_out(optimizer)


def add_param_group(original: Callable[..., None], optimizer: optim.Optimizer, param_group: dict[str, Any]) -> None:
    """Stand in for torch's method. Inside a step, `layer.weight` may be a gathered copy, which no step would train."""
    original(optimizer, param_group)
    for group in optimizer.param_groups[-1:]:
        group["params"][:] = map(parameter_of, group["params"])


def _adopt(optimizer: optim.Optimizer) -> None:
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam) or hasattr(optimizer, "consolidate_state_dict"):
        raise ValueError(
            f"{type(optimizer).__name__} cannot work on sharded parameters. Use another optimizer, or strategy='ddp'."
        )
    vars(optimizer)[_ADOPTED] = _Adoption()
    optimizer.register_load_state_dict_post_hook(_lay_state_out)
    if type(optimizer) in _ELEMENTWISE:
        _step_on_shards(optimizer)
    muon.divide_work(optimizer, Patches(), muon.Parameters(slicing_ranks=_slicing_ranks, before_edit=edits.before_edit))


def _slicing_ranks(parameter: Tensor) -> Ranks | None:
    service = service_of(parameter)
    if service is None or TensorLayout.of(parameter).sliced_by != BY_PLAN:
        return None
    return service.unit.model.dims.replica


def _lay_state_out(optimizer: optim.Optimizer) -> None:
    """Lay the state out like the parameters. It may have been built before they were sharded, or loaded whole."""
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and key != "step":
                state[key] = _named_state(parameter, key, _state_for(parameter, key, value))


def _state_for(parameter: Tensor, key: str, value: Tensor) -> Tensor:
    """Convert one tensor of an optimizer's state to the layout and the device of its parameter."""
    if value.is_meta:
        raise ValueError(f"The optimizer's {key!r} was built on the meta device. Build the optimizer after set-up.")
    if not is_sharded(parameter):
        return value if is_sharded(value) else value.to(parameter.device)
    if is_sharded(value):  # Lightning moves the state of offloaded shards to the GPU
        return laid_out_like(value, local_tensor(value).to(parameter.device))
    if value.shape == parameter.shape:
        return laid_out_like(parameter, own_part(parameter, value).to(parameter.device, copy=True).contiguous())
    return value.to(parameter.device)


def _named_state(parameter: Tensor, key: str, value: Tensor) -> Tensor:
    """Let one rank read or save a sharded tensor of the state whole. See Note [Origins]."""
    if is_sharded(value):
        note_kept(mark_sharded(value), f"the state {key}", [parameter])
    return value


def _name_new_state(optimizer: optim.Optimizer) -> None:
    """Name the sharded state that a step has made past our tensor type, as Muon's does."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor):  # some optimizers keep other things there
            for key, value in state.items():
                if is_sharded(value) and origin_of(value) is None:
                    _named_state(parameter, key, value)


def follow_unsharded(optimizer: optim.Optimizer, made_whole: Mapping[Tensor, Tensor]) -> None:
    """Let an optimizer step on parameters that are whole again. Its state stays sharded until it does.

    `made_whole` has another object only for a parameter that the user's own `fully_shard` had made.
    """
    if not any(parameter in made_whole for parameter in parameters_of(optimizer)):
        return
    if isinstance(optimizer, CombinedOptimizer):  # its parts come by themselves
        return
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            whole = made_whole.get(parameter, parameter)
            group["params"][index] = whole
            if whole is not parameter and parameter in optimizer.state:
                optimizer.state[whole] = optimizer.state.pop(parameter)
    if _ADOPTED in vars(optimizer):
        vars(optimizer)[_ADOPTED].sharded = 0
    optimizer.register_step_pre_hook(_gather_state)


def _gather_state(optimizer: optim.Optimizer, args: object, kwargs: object) -> None:
    for parameter in parameters_of(optimizer):
        if is_sharded(parameter):  # it belongs to another model, or was sharded again
            continue
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if is_sharded(value):
                state[key] = whole_on_cpu(value).to(parameter.device)


def before_step(optimizer: optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Get any optimizer of this process ready to step, if it has sharded parameters."""
    adopt_optimizer(optimizer)
    if _ADOPTED not in vars(optimizer):
        return
    has_closure = any(args[1:]) or kwargs.get("closure")  # the first argument is the optimizer
    readers.before_step(bool(has_closure))
    if not has_closure:  # with a closure, the gradients are not complete yet
        _reduce_held_back(optimizer)
    for service in _services_in_a_pass(optimizer):
        service.unit.references.update_shard(service)
    vars(optimizer)[_ADOPTED].update_check.before_step(optimizer)
    _bring_scalars_to_cpu(optimizer)
    stepping_optimizers.add(optimizer)


def _bring_scalars_to_cpu(optimizer: optim.Optimizer) -> None:
    """Make a fused step on offloaded shards safe.

    torch's fused steps copy their scalars to the parameters' device without waiting, and a CPU reads them too early.
    """
    fused = [group for group in optimizer.param_groups if group.get("fused")]
    offloaded = [group for group in fused if any(parameter.is_cpu for parameter in group["params"])]
    if not offloaded:
        return
    for name in vars(optimizer).keys() & {"grad_scale", "found_inf"}:  # the loss scaler's, for this one step
        scalar = getattr(optimizer, name)
        if isinstance(scalar, Tensor):
            setattr(optimizer, name, scalar.cpu())
    if any(isinstance(group["lr"], Tensor) and not group["lr"].is_cpu for group in offloaded):
        raise ValueError("With cpu_offload the optimizer steps on the CPU. Pass lr as a number or a CPU tensor.")


def _reduce_held_back(optimizer: optim.Optimizer) -> None:
    """Reduce the gradients that no-sync has held back, or the optimizer would step on the zeros in their place.

    Under a strategy that is done by now.
    """
    parameters = set(map(id, parameters_of(optimizer)))
    for model in _models_of(optimizer):
        if not parameters.isdisjoint(map(id, model.unsynced_parameters())):
            model.sync_gradients()


def _models_of(optimizer: optim.Optimizer) -> list[ShardedModel]:
    services = map(service_of, parameters_of(optimizer))
    return list(dict.fromkeys(service.unit.model for service in services if service is not None))


def _services_in_a_pass(optimizer: optim.Optimizer) -> list[ParameterService]:
    """The services of the optimizer's parameters, if it steps inside a forward pass. See Note [One weight]."""
    if not any(model.is_running for model in living_models):
        return []
    return [service for service in map(service_of, parameters_of(optimizer)) if service is not None]


def after_step(optimizer: optim.Optimizer, args: object, kwargs: object) -> None:
    """Tell the models that their shards have changed."""
    if _ADOPTED not in vars(optimizer):
        return
    stepping_optimizers.discard(optimizer)
    if type(optimizer) not in _ELEMENTWISE:
        _name_new_state(optimizer)
    note_stepped(parameters_of(optimizer))
    note_stepped(value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values())
    models = _models_of(optimizer)
    for model in models:
        edits.note_edit()
        model.free_gathered()
    for service in _services_in_a_pass(optimizer):
        service.unit.references.update_copy(service)
    if models:
        vars(optimizer)[_ADOPTED].update_check.after_step(optimizer, models[0].context)


def _step_on_shards(optimizer: optim.Optimizer) -> None:
    """Make the optimizer's step work on plain local tensors. Its closure and hooks still see the real parameters.

    DTensor's dispatch costs more than the update of a shard.
    """
    original = optimizer.step

    # A bound method with the original's attributes is what schedulers expect to find.
    @functools.wraps(getattr(original, "__func__", original))
    def step(self: optim.Optimizer, closure: Callable[[], object] | None = None) -> object:
        if closure is None:  # `before_step` will see the one below
            _reduce_held_back(self)
        with Patches() as stack:
            stack.set(self, torch_compat.BEFORE_POST_HOOKS, stack.close)

            def then_swap() -> Any:
                loss = closure() if closure is not None else None
                stack.enter_context(_plain_shards(self))
                return loss

            return original(then_swap)

    vars(optimizer)["step"] = types.MethodType(step, optimizer)


@contextlib.contextmanager
def _plain_shards(optimizer: optim.Optimizer) -> Iterator[None]:
    """Show the optimizer this rank's part of each parameter that has a gradient, and of its state."""
    groups = optimizer.param_groups
    real_state = optimizer.state
    real_lists = [group["params"] for group in groups]
    shard_lists = []
    shard_state: defaultdict[Tensor, Any] = defaultdict(dict)
    swapped = []  # each parameter with its real state, the parts as they were shown, and the dict that the step edits
    with torch_compat.without_subclass_hooks():
        for parameters in real_lists:
            shards = []
            for parameter in parameters:
                gradient = parameter.grad
                if gradient is None:
                    continue
                shard = local_tensor(parameter).detach()
                shard.grad = local_tensor(gradient)
                shards.append(shard)
                real = real_state[parameter]
                shown = {key: local_tensor(value) for key, value in real.items()}
                state = shown.copy()
                shard_state[shard] = state
                swapped.append((parameter, real, shown, state))
            shard_lists.append(shards)
    try:
        optimizer.state = shard_state
        for group, shards in zip(groups, shard_lists, strict=True):
            group["params"] = shards
        yield
    finally:
        optimizer.state = real_state
        for group, parameters in zip(groups, real_lists, strict=True):
            group["params"] = parameters
        for parameter, real, shown, state in swapped:
            for key, value in state.items():
                if key not in shown or value is not shown[key]:
                    is_part = isinstance(value, Tensor) and value.ndim > 0
                    real[key] = _named_state(parameter, key, laid_out_like(parameter, value)) if is_part else value
            if not real:  # plain SGD keeps no state
                del real_state[parameter]
