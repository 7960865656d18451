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
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from lightning_lockstep import torch_compat
from lightning_lockstep.agreement.meeting import meet, request
from lightning_lockstep.comm import current_world
from lightning_lockstep.torch_compat import local_tensor

_READS_VALUES = {"tolist", "numpy", "item", "__array__", "__getitem__"}
_READS_TYPE_ONLY = {"to", "type_as"}
# DTensor would fill every shard from the same random stream on CPU, and cannot index in place.
_NEEDS_WHOLE_TENSOR = {
    *("normal_", "uniform_", "kaiming_uniform_", "bernoulli_", "random_", "exponential_", "log_normal_", "cauchy_"),
    *("geometric_", "fill_diagonal_", "__setitem__"),
}
_LEFT_TO_DTENSOR = ("__set__", "_foreach_", "_fused_", "_has_", "is_", "backward", "__hash__")
_WHEN_CLEARED = "_lockstep_when_cleared"
_AUGMENTED = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
_ADVICE = "A sharded parameter was used outside its module's forward pass, which every rank must then do alike."


class ParameterService:
    """Lets a rank ask for a parameter that the others do not need. Its unit keeps it alive."""

    by_parameter: ClassVar["weakref.WeakValueDictionary[int, ParameterService]"] = weakref.WeakValueDictionary()

    def __init__(self, parameter: DTensor, name: str, unit: Any) -> None:
        self.parameter, self.name, self.unit, self.number = parameter, name, unit, -1
        self.by_parameter[id(parameter)] = self

    def serve(self) -> None:
        gather_whole(self.parameter)


class ShardedTensor(DTensor):
    """See Note [Gather on demand]."""

    __slots__ = ()
    # Such gradients reach `.grad` at any time in a backward pass, so reductions must not fill it in the background.
    ever_differentiated = False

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


def like(sharded: Any, local: Tensor) -> DTensor:
    """`local` as this rank's part of a tensor laid out like `sharded`."""
    return torch_compat.wrap_like(sharded, local)


def own_part(sharded: DTensor, whole: Tensor) -> Tensor:
    """The part of `whole` that this rank holds of a tensor laid out like `sharded`."""
    for dim, placement in enumerate(sharded.placements):
        if isinstance(placement, Shard):
            length = whole.shape[placement.dim]
            rows = -(-length // sharded.device_mesh.size(dim))
            start = min(rows * sharded.device_mesh.get_local_rank(dim), length)
            whole = whole.narrow(placement.dim, start, min(rows, length - start))
    return whole


def gather_whole(tensor: DTensor, device: torch.device | None = None) -> Tensor:
    """A new plain tensor with all of `tensor`'s values. The caller has made sure that every rank is here."""
    with torch_compat.without_subclass_hooks(), torch.no_grad():
        mesh, (*outer, inner) = tensor.device_mesh, tensor.placements
        if inner != Shard(0) or not all(placement.is_replicate() for placement in outer):
            return local_tensor(tensor.redistribute(mesh, [Replicate()] * mesh.ndim)).clone()
        shard = local_tensor(tensor).to(device)
        group = current_world().group(shard.device, mesh.get_group(mesh.ndim - 1))
        rows = -(-len(tensor) // group.size)
        padded = shard.new_empty((group.size, rows, *tensor.shape[1:]))
        padded[group.rank, : len(shard)] = shard
        group.all_gather(padded, padded[group.rank])
        return padded.flatten(0, 1)[: len(tensor)]


def _call(func: Callable[..., Any], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _note_clearing(func, name, args)
    if func is torch_compat.UNSCALE_GRADIENTS:
        return _unscale(*args)
    if name == "__set__" and func.__self__.__name__ == "data":  # type: ignore[attr-defined]
        # Setting `.data` would leave the shard that FSDP2 gathers untouched.
        _call(Tensor.copy_, "copy_", (args[0].detach(), args[1].detach()), {})
        return None
    if name.startswith(_LEFT_TO_DTENSOR):
        return _convert(func(*args, **kwargs), DTensor, mark_sharded)
    if name in _READS_TYPE_ONLY and not isinstance(args[0], DTensor):
        return func(args[0], *_convert(args[1:], DTensor, local_tensor), **kwargs)
    first = args[0] if args else kwargs.get("tensor")
    target = kwargs.get("out", first if _writes(name) else None)
    if isinstance(target, DTensor):
        if name == "copy_" and not isinstance(args[1], DTensor) and isinstance(args[1], Tensor):
            local_tensor(target).data.copy_(own_part(target, args[1].expand(target.shape)))
            return target
        if name in _NEEDS_WHOLE_TENSOR:
            return _edit_whole(target, func, args, kwargs)
        args, kwargs = _convert((args, kwargs), Tensor, lambda tensor: _replicated(tensor, target))
        return func(*args, **kwargs)
    if name not in _READS_VALUES and not _mixes((args, kwargs)):
        result = func(*args, **kwargs)
        if not _is_differentiable(result):
            return _convert(result, DTensor, _completed)
    whole_args, whole_kwargs = _convert((args, kwargs), DTensor, _on_demand)
    result = func(*whole_args, **whole_kwargs)
    if name == "__getitem__" and isinstance(args[0], DTensor) and not result.requires_grad:
        result = result.as_subclass(_Excerpt)
        result.origin = args
    return result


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


def _writes(name: str) -> bool:
    return name in _AUGMENTED or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


class _Excerpt(Tensor):
    """What indexing gives. It is a copy, so an edit such as `weight[0].zero_()` has to be written back."""

    origin: tuple[Any, ...]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        with torch_compat.without_subclass_hooks():
            plain_args, plain_kwargs = _convert((args, kwargs or {}), cls, lambda t: t.as_subclass(Tensor))
        result = func(*plain_args, **plain_kwargs)
        if isinstance(target, cls) and _writes(getattr(func, "__name__", "")):
            sharded, index = target.origin
            sharded[index] = result if result is not None else plain_args[0]
        return result


def _mixes(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not isinstance(value, DTensor) and (value.ndim > 0 or value.requires_grad)
    if isinstance(value, list | tuple | dict):
        return any(map(_mixes, value.values() if isinstance(value, dict) else value))
    return False


def _convert(value: Any, kind: type[Tensor], function: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(_convert(item, kind, function) for item in value)
    if type(value) is dict:
        return {key: _convert(item, kind, function) for key, item in value.items()}
    return value


def _replicated(tensor: Tensor, beside: DTensor) -> Any:
    if isinstance(tensor, DTensor) or tensor.ndim == 0:
        return tensor
    mesh = beside.device_mesh
    local = tensor.detach().to(beside.device)
    return torch_compat.wrap_local(local, mesh, [Replicate()] * mesh.ndim, local.shape, local.stride())


def _on_demand(tensor: DTensor) -> Tensor:
    service = ParameterService.by_parameter.get(id(tensor))
    call = f"gathering {service.name if service else f'a sharded tensor of shape {tuple(tensor.shape)}'}"
    if torch.is_grad_enabled() and tensor.requires_grad:
        ShardedTensor.ever_differentiated = True
        meet(call, advice=_ADVICE)
        whole: Tensor = _Gather.apply(tensor, call)
        return whole
    if service is not None and not torch_compat.in_backward():
        request(call, service.number)
    elif not all(placement.is_replicate() for placement in tensor.placements):
        meet(call, advice=_ADVICE)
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
        meet(f"the backward pass of {ctx.call}", advice=_ADVICE)
        current_world().group(mean.device).all_reduce(mean, "mean")
        return like(ctx.tensor, own_part(ctx.tensor, mean).clone()), None


@torch.no_grad()
def _edit_whole(target: DTensor, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    meet(f"{func.__name__} on a sharded tensor of shape {tuple(target.shape)}", advice=_ADVICE)
    whole = gather_whole(target)
    args, kwargs = _convert((args, kwargs), DTensor, lambda tensor: whole if tensor is target else gather_whole(tensor))
    func(*args, **kwargs)
    current_world().group(whole.device).broadcast(whole)
    local_tensor(target).copy_(own_part(target, whole))
    return target


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """The loss scaler's one operation. An overflow in any shard must skip the step on every rank."""
    shards = [shard for shard in map(local_tensor, gradients) if shard.numel()]
    if shards:
        torch_compat.UNSCALE_GRADIENTS(shards, found_inf, inverse_scale)
    meet("unscaling gradients")
    current_world().group(found_inf.device).all_reduce(found_inf, "max")
