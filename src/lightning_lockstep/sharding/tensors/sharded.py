"""Sharded parameters that behave as whole ones when code uses them outside their unit's forward pass.

Note [Gather on demand]
FSDP2 gathers a unit while the unit runs. Code that calls a layer inside it directly, or reads a weight in a custom
method, meets a DTensor, which refuses to mix with ordinary tensors. Ours gathers itself for that one operation, and its
gradient is averaged over the ranks like any other. Operations among shards stay sharded, so optimizers and weight
averaging gather nothing.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call
from lightning_lockstep.sharding.tensors.layout import gather_whole, like, own_part
from lightning_lockstep.sharding.tensors.lists import call_by_kind
from lightning_lockstep.sharding.tensors.views import WholeView, convert, is_in_place
from lightning_lockstep.torch_compat import local_tensor

_READS_VALUES = {"tolist", "numpy", "item", "__array__", "__getitem__"}
_READS_TYPE_ONLY = {"to", "type_as"}
# DTensor would fill every shard from the same random stream on CPU, and cannot index in place.
_NEEDS_WHOLE_TENSOR = {
    *("normal_", "uniform_", "kaiming_uniform_", "bernoulli_", "random_", "exponential_", "log_normal_", "cauchy_"),
    *("geometric_", "fill_diagonal_", "__setitem__"),
}
_LEFT_TO_DTENSOR = ("__set__", "_has_", "is_", "backward", "__hash__")
_SERVICE = "_lockstep_service"
_WHEN_CLEARED = "_lockstep_when_cleared"
_RANDOM_LIKE = {"rand_like", "randn_like", "randint_like"}
_ADVICE = "A sharded parameter was used outside its module's forward pass, which every rank must then do alike."


class ParameterService:
    """Lets a rank ask for a parameter that the others do not need. Its unit keeps it alive."""

    def __init__(self, parameter: DTensor, name: str, unit: Any) -> None:
        self.parameter, self.name, self.unit, self.number = parameter, name, unit, -1
        self.copy: Tensor | None = None
        vars(parameter)[_SERVICE] = weakref.ref(self)

    def serve(self) -> None:
        gather_whole(self.parameter)


def service_of(tensor: Tensor) -> ParameterService | None:
    """A copy of a parameter has its attributes, but no unit."""
    service: ParameterService | None = vars(tensor)[_SERVICE]() if _SERVICE in vars(tensor) else None
    return service if service is not None and service.parameter is tensor else None


class ShardedTensor(DTensor):
    """See Note [Gather on demand]."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if len(types) > 1 and any(getattr(kind, "copies_into_shards", False) for kind in types):
            return NotImplemented  # a tensor that is still in a checkpoint reads only the rows that it must
        with torch_compat.without_subclass_hooks():
            if (name := getattr(func, "__name__", "")) != "__get__":
                return _call(func, name, args, kwargs or {})
            value = func(*args)
            if not isinstance(value, DTensor):
                return value
            return func(_on_demand(args[0])) if _is_differentiable(value) else mark_sharded(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update(vars(self))
        memo[id(self)] = copied
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        warnings.warn(
            "Only this rank's shards are being saved. For whole weights use Trainer.save_checkpoint or Fabric.save, "
            "or take the state dict inside lockstep.summon_full_params.",
            stacklevel=2,
        )
        return like(self, local_tensor(self).detach()).__reduce_ex__(protocol)


def mark_sharded(value: Any) -> Any:
    if type(value) is DTensor:
        value.__class__ = ShardedTensor
    return value


def when_cleared(gradient: Tensor, callback: Callable[[], None] | None) -> None:
    """Call back when this gradient of a sharded parameter is zeroed or taken off it."""
    vars(gradient)[_WHEN_CLEARED] = callback


def _note_clearing(func: Any, name: str, args: tuple[Any, ...]) -> None:
    if name == "__set__" and func.__self__.__name__ == "grad":
        cleared = [args[0].grad] if args[1] is None else []
    else:
        cleared = [args[0]] if name == "zero_" else args[0] if name == "_foreach_zero_" else []
    for gradient in cleared:
        if (callback := getattr(gradient, _WHEN_CLEARED, None)) is not None:
            callback()


def _with_gathered_inputs(arguments: dict[str, Any]) -> dict[str, Any]:
    """For autograd's `inputs=`: it is a parameter's gathered copy that is in the graph."""
    if arguments.get("inputs") is None:
        return arguments
    inputs = [arguments["inputs"]] if isinstance(arguments["inputs"], Tensor) else list(arguments["inputs"])
    copies = [copy for copy in map(_copy_of, inputs) if not isinstance(copy, DTensor) and copy.requires_grad]
    return arguments | {"inputs": [*inputs, *copies]}


def _copy_of(tensor: Tensor) -> Tensor:
    service = service_of(tensor)
    return tensor if service is None or service.copy is None else service.copy


def _assign(attribute: str, target: DTensor, value: Tensor) -> None:
    """DTensor would take a whole gradient for a shard, and `.data` would not change the shard that FSDP2 gathers."""
    if (value.shape, value.dtype) != (target.shape, target.dtype):
        raise RuntimeError("A sharded parameter cannot change its shape or dtype. Convert the model before set-up.")
    if attribute == "data":
        _call(Tensor.copy_, "copy_", (target.detach(), value.detach()), {})
    elif isinstance(value, DTensor) and value.placements == target.placements:
        target.grad = value
    else:
        whole = _on_demand(value) if isinstance(value, DTensor) else value
        target.grad = like(target, own_part(target, whole.detach()).to(target.device, copy=True).contiguous())


def _call(func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _note_clearing(func, name, args)
    if func is torch_compat.UNSCALE_GRADIENTS:
        return _unscale(*args)
    if (
        name == "__set__"
        and (attribute := cast(Any, func).__self__.__name__) in ("data", "grad")
        and args[1] is not None
    ):
        return _assign(attribute, *args) if isinstance(args[0], DTensor) else func(args[0], _on_demand(args[1]))
    if func is torch.autograd.grad:
        return func(args[0], convert(args[1], DTensor, _copy_of), *args[2:], **kwargs)
    if func is torch.autograd.backward:
        return func(*args, **_with_gathered_inputs(kwargs))
    if name.startswith("new_") and isinstance(args[0], DTensor):
        return func(local_tensor(args[0]), *args[1:], **kwargs)
    if name in _RANDOM_LIKE:  # or equally seeded ranks would draw the same values for their different rows
        whole = func(local_tensor(args[0]).new_empty(args[0].shape), *args[1:], **kwargs)
        return mark_sharded(like(args[0], own_part(args[0], whole).clone()))
    if (is_in_place(name) and name != "requires_grad_") or isinstance(kwargs.get("out"), DTensor):
        assert ParallelContext.latest is not None
        ParallelContext.latest.job.before_edit()
    if name == "_foreach_copy_":  # DTensor lacks it
        return [_call(Tensor.copy_, "copy_", pair, {}) for pair in zip(*args[:2], strict=True)]
    if name.startswith(("_foreach_", "_fused_")):
        return convert(call_by_kind(func, args, kwargs, _on_demand), DTensor, mark_sharded)
    if name.startswith(_LEFT_TO_DTENSOR):
        return convert(func(*args, **kwargs), DTensor, mark_sharded)
    if name in _READS_TYPE_ONLY and not isinstance(args[0], DTensor):
        return func(args[0], *convert(args[1:], DTensor, local_tensor), **kwargs)
    first = args[0] if args else kwargs.get("tensor")
    target = kwargs.get("out", first if is_in_place(name) else None)
    if isinstance(target, DTensor):
        if name == "copy_" and not isinstance(args[1], DTensor) and isinstance(args[1], Tensor):
            local_tensor(target).data.copy_(own_part(target, args[1].expand(target.shape)))
            return target
        if name in _NEEDS_WHOLE_TENSOR:
            return _edit_whole(target, func, args, kwargs)
        args, kwargs = convert((args, kwargs), Tensor, lambda tensor: _replicated(tensor, target))
        return func(*args, **kwargs)
    if name not in _READS_VALUES and not _mixes((args, kwargs)):
        # What DTensor cannot do, such as flatten uneven shards, is done on the whole tensor.
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            pass
        else:
            if not _is_differentiable(result):
                return convert(result, DTensor, _completed)
    whole_args, whole_kwargs = convert((args, kwargs), DTensor, _on_demand)
    result = func(*whole_args, **whole_kwargs)
    return WholeView.of(result, first, whole_args[0]) if args and isinstance(first, DTensor) else result


def _completed(result: DTensor) -> Tensor:
    """A sum or norm over shards is the whole tensor's, at once. A single number is an ordinary tensor."""
    if result.ndim == 0:
        return _on_demand(result)
    if any(placement.is_partial() for placement in result.placements):
        result = _replicated(_on_demand(result), result)
    marked: Tensor = mark_sharded(result)
    return marked


def _is_differentiable(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_is_differentiable, result))
    return isinstance(result, DTensor) and result.grad_fn is not None


def _mixes(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not isinstance(value, DTensor) and (value.ndim > 0 or value.requires_grad)
    if isinstance(value, list | tuple | dict):
        return any(map(_mixes, value.values() if isinstance(value, dict) else value))
    return False


def _replicated(tensor: Tensor, beside: DTensor) -> Any:
    if isinstance(tensor, DTensor) or tensor.ndim == 0:
        return tensor
    mesh = beside.device_mesh
    local = tensor.detach().to(beside.device)
    return torch_compat.wrap_local(local, mesh, [Replicate()] * mesh.ndim, local.shape, local.stride())


def _on_demand(tensor: DTensor) -> Tensor:
    service = service_of(tensor)
    context = ParallelContext.current()
    call = f"gathering {service.name if service else f'a sharded tensor of shape {tuple(tensor.shape)}'}"
    if torch.is_grad_enabled() and tensor.requires_grad:
        context.job.has_outside_gradients = True
        context.control.announce(call, _ADVICE)
        whole: Tensor = _Gather.apply(tensor, call)
        return whole
    if service is not None and not torch_compat.in_backward():
        context.control.announce(Call(call, service.number, alone=True))
    elif not all(placement.is_replicate() for placement in tensor.placements):
        context.control.announce(call, _ADVICE)
    return gather_whole(tensor)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, call: str) -> Tensor:
        ctx.tensor, ctx.call = tensor, call
        return gather_whole(tensor).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        mean = gradient.clone(memory_format=torch.contiguous_format)
        context = ParallelContext.current()
        context.control.announce(f"the backward pass of {ctx.call}", _ADVICE)
        context.data_group(mean.device).all_reduce(mean, "mean")
        if (service := service_of(ctx.tensor)) is not None:
            service.unit.fsdp.wait_for_reduction()  # the result is added to the same gradient
            service.unit.model.usage.keep_zeros(service.name)
        return like(ctx.tensor, own_part(ctx.tensor, mean).to(ctx.tensor.device, copy=True)), None


@torch.no_grad()
def _edit_whole(target: DTensor, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    context = ParallelContext.current()
    context.control.announce(f"{func.__name__} on a sharded tensor of shape {tuple(target.shape)}", _ADVICE)
    whole = gather_whole(target)
    args, kwargs = convert((args, kwargs), DTensor, lambda tensor: whole if tensor is target else gather_whole(tensor))
    func(*args, **kwargs)
    context.group(whole.device).broadcast(whole)
    local_tensor(target).copy_(own_part(target, whole))
    return target


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """The loss scaler's one operation. An overflow in any shard must skip the step on every rank."""
    shards = [shard for shard in map(local_tensor, gradients) if shard.numel()]
    if found_inf.is_cpu and any(isinstance(g, DTensor) and g.device_mesh.device_type != "cpu" for g in gradients):
        torch.accelerator.synchronize()  # for offloaded shards, the scaler copies its factor without waiting
    if shards:
        torch_compat.UNSCALE_GRADIENTS(shards, found_inf, inverse_scale)
    context = ParallelContext.current()
    context.control.announce("unscaling gradients")
    context.group(found_inf.device).all_reduce(found_inf, "max")
