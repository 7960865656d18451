"""Makes any optimizer work on sharded parameters. `global_hooks.py` runs `before_step` and `after_step` for each."""

import contextlib
import functools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, optim

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import is_sharded, laid_out_like, own_part
from lightning_lockstep.optim import muon
from lightning_lockstep.optim.combined import CombinedOptimizer, parameters_of
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.model import ShardedModel
from lightning_lockstep.sharding.setup.replacements import replacement_of
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.sharding.tensors.gathering import service_of, whole_on_cpu
from lightning_lockstep.sharding.update_check import UpdateCheck
from lightning_lockstep.torch_compat import local_tensor

# These treat every value on its own, so they need not know that they see a shard. A subclass may not.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
)
# On an optimizer that has sharded parameters: its `UpdateCheck`.
_ADOPTED = "_lockstep_adopted"


def adopt_optimizer(optimizer: optim.Optimizer) -> None:
    """Point an optimizer, and its state, at the sharded parameters. It leaves any other optimizer as it is."""
    if isinstance(optimizer, CombinedOptimizer):
        for part in optimizer.optimizers:
            adopt_optimizer(part)
        return
    has_shards = False
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = replacement_of(old)
            group["params"][index] = new
            has_shards = has_shards or is_sharded(new)
            if new is not old and old in optimizer.state:
                state = optimizer.state.pop(old)
                optimizer.state[new] = {key: _state_for(new, key, value) for key, value in state.items()}
    if not has_shards or _ADOPTED in vars(optimizer):
        return
    if isinstance(optimizer, optim.LBFGS | optim.SparseAdam) or hasattr(optimizer, "consolidate_state_dict"):
        raise ValueError(
            f"{type(optimizer).__name__} cannot work on sharded parameters. Use another optimizer, or strategy='ddp'."
        )
    vars(optimizer)[_ADOPTED] = UpdateCheck()
    for parameter, state in optimizer.state.items():  # Lightning moves the state of offloaded shards to the GPU
        for key, value in state.items():
            if is_sharded(value) and value.device != parameter.device:
                state[key] = laid_out_like(value, local_tensor(value).to(parameter.device))
    if type(optimizer) in _ELEMENTWISE:
        _step_on_shards(optimizer)
    muon.divide_work(optimizer, Patches(), before_edit=edits.before_edit)


def _state_for(parameter: Tensor, key: str, value: object) -> object:
    """Convert one value of an optimizer's state to the layout and the device of its new parameter."""
    if not isinstance(value, Tensor) or is_sharded(value) or key == "step":
        return value
    if value.is_meta:
        raise ValueError(f"The optimizer's {key!r} was built on the meta device. Build the optimizer after set-up.")
    if is_sharded(parameter) and value.shape == parameter.shape:
        return laid_out_like(parameter, own_part(parameter, value).to(parameter.device, copy=True).contiguous())
    return value.to(parameter.device)


def follow_unsharded(optimizer: optim.Optimizer) -> None:
    """Point an optimizer at whole parameters again. Its state stays sharded unless it takes another step."""

    def gather_state(optimizer: optim.Optimizer, args: object, kwargs: object) -> None:
        for parameter in parameters_of(optimizer):
            if is_sharded(parameter):  # it belongs to another model
                continue
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if is_sharded(value):
                    state[key] = whole_on_cpu(value).to(parameter.device)

    before = list(map(id, parameters_of(optimizer)))
    adopt_optimizer(optimizer)
    if before != list(map(id, parameters_of(optimizer))):
        optimizer.register_step_pre_hook(gather_state)


def before_step(optimizer: optim.Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    """Get any optimizer of this process ready to step, if it has sharded parameters."""
    adopt_optimizer(optimizer)
    if _ADOPTED not in vars(optimizer):
        return
    has_closure = any(args[1:]) or kwargs.get("closure")  # the first argument is the optimizer
    if not has_closure:  # with a closure, the gradients are not complete yet
        _reduce_held_back(optimizer)
    vars(optimizer)[_ADOPTED].before_step(optimizer)
    _bring_scalars_to_cpu(optimizer)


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


def after_step(optimizer: optim.Optimizer, args: object, kwargs: object) -> None:
    """Tell the models that their shards have changed."""
    if _ADOPTED not in vars(optimizer):
        return
    models = _models_of(optimizer)
    for model in models:
        edits.note_edit()
        model.free_gathered()
    if models:
        vars(optimizer)[_ADOPTED].after_step(optimizer, models[0].context)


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
                    real[key] = laid_out_like(parameter, value) if is_part else value
            if not real:  # plain SGD keeps no state
                del real_state[parameter]
