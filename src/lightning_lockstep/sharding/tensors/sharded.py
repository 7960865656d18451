"""Sharded parameters that behave as whole ones when code uses them outside their unit's forward pass.

Note [Gather on demand]
FSDP2 gathers a unit while the unit runs. Code that calls a layer inside it directly, or reads a weight in a custom
method, meets a DTensor, which refuses to mix with ordinary tensors. Ours gathers itself for that one operation, and its
gradient is averaged over the ranks like any other. Pointwise operations and conversions among shards stay sharded, so
optimizers and weight averaging gather nothing. Whatever an operation writes to a gathered copy goes back to the shards:
we know of it from the operator's schema, or else from the copy's write count. What cannot go back raises.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import TensorLayout, laid_out_like, own_part
from lightning_lockstep.sharding.living import living_models
from lightning_lockstep.sharding.tensors.aliases import detach_aliases, note_alias
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.sharding.tensors.gathering import (
    ADVICE,
    SOURCE,
    inherit_source,
    on_demand,
    service_of,
    source_of,
    whole_on_cpu,
)
from lightning_lockstep.sharding.tensors.lists import call_by_kind
from lightning_lockstep.sharding.tensors.operators import Kind, operator_of
from lightning_lockstep.sharding.tensors.views import WholeView, call_on_gathered
from lightning_lockstep.sharding.tensors.whole import gather_whole
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import leaves_of_type, map_type

_WHOLE = "_lockstep_whole"
_IS_GRADIENT = "_lockstep_is_gradient"
_WHEN_CLEARED = "_lockstep_when_cleared"


class ShardedTensor(DTensor):
    """See Note [Gather on demand]."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if len(types) > 1 and any(kind is WholeView or getattr(kind, "copies_into_shards", False) for kind in types):
            return NotImplemented  # a view may be written to, and a tensor in a checkpoint reads only the rows it must
        with torch_compat.without_subclass_hooks():
            if not isinstance(func, MethodWrapperType):
                return _call(func, args, kwargs or {})
            if func.__name__ == "__set__":
                return _set_attribute(func, *args)
            value = func(*args)
            if not isinstance(value, DTensor):
                return value
            if (attribute := getattr(func.__self__, "__name__", "")) == "grad":
                vars(value)[_IS_GRADIENT] = True
            elif attribute == "data":
                note_alias(args[0], value)
            return call_on_gathered(func, args, {}, on_demand) if _is_differentiable(value) else mark_sharded(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copied).update({name: value for name, value in vars(self).items() if not name.startswith("_lockstep")})
        inherit_source(copied, self, is_copy=True)
        memo[id(self)] = copied
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        if source_of(self) is not None:
            return whole_on_cpu(self).__reduce_ex__(protocol)
        warnings.warn(
            "Only this rank's shards are being saved. For whole weights use Trainer.save_checkpoint or Fabric.save, "
            "or take the state dict inside lockstep.summon_full_params.",
            stacklevel=2,
        )
        return laid_out_like(self, local_tensor(self).detach()).__reduce_ex__(protocol)


def mark_sharded(value: Any) -> Any:
    if type(value) is DTensor:
        value.__class__ = ShardedTensor
    return value


def when_cleared(gradient: Tensor, callback: Callable[[], None] | None) -> None:
    """Call back when this gradient of a sharded parameter is zeroed or taken off it."""
    vars(gradient)[_WHEN_CLEARED] = callback


def _note_cleared(gradients: Iterable[Tensor | None]) -> None:
    for gradient in gradients:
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


def _set_attribute(setter: Any, target: Tensor, value: Any) -> None:
    """DTensor would take a whole gradient for a shard, and `.data` would not change the shard that FSDP2 gathers."""
    attribute = setter.__self__.__name__
    if attribute not in ("data", "grad") or value is None:
        _note_cleared([target.grad] if attribute == "grad" else [])
        setter(target, value)
    elif not isinstance(target, DTensor):
        setter(target, on_demand(value))
    elif (value.shape, value.dtype) != (target.shape, target.dtype):
        raise RuntimeError("A sharded parameter cannot change its shape or dtype. Convert the model before set-up.")
    elif attribute == "data":
        detach_aliases(target)
        _call(Tensor.copy_, (target.detach(), value.detach()), {})
    elif _is_laid_out_like(target, value):
        target.grad = value
    else:
        rows = _local_operand(target, _averaged(value))
        target.grad = laid_out_like(target, rows.clone(memory_format=torch.contiguous_format))


def _averaged(gradient: Tensor) -> Tensor:
    """A whole gradient that the user hands us may be this rank's own, of which only its rows would count."""
    context = ParallelContext.current()
    if isinstance(gradient, DTensor) or not gradient.ndim or not context.safeguards.average_assigned:
        return gradient
    everyones = context.control.try_sync("comparing an assigned gradient", checksums([gradient])[0])
    if everyones is None or len(set(everyones)) == 1:
        return gradient
    mean = gradient.detach().clone(memory_format=torch.contiguous_format)
    context.group(context.dims.loss, mean.device).all_reduce(mean, "mean")
    return mean


def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is torch_compat.UNSCALE_GRADIENTS:
        return _unscale(*args)
    if func is torch_compat.COPY_EACH:  # DTensor lacks it
        return [_call(Tensor.copy_, pair, {}) for pair in zip(*args[:2], strict=True)]
    if func is torch_compat.MAX_OF_EACH:  # DTensor's fails on an empty shard
        return [_call(torch.max, (each,), {}) if isinstance(each, DTensor) else each.max() for each in args[0]]
    if func is torch.autograd.grad:
        for service in filter(None, map(service_of, leaves_of_type(args[1], DTensor))):
            service.unit.model.has_local_gradients = True
        return func(args[0], map_type(args[1], DTensor, _copy_of), *args[2:], **kwargs)
    if func is torch.autograd.backward:
        return func(*args, **_with_gathered_inputs(kwargs))
    if func in (Tensor.untyped_storage, Tensor.data_ptr) and SOURCE in vars(args[0]):
        return _memory_of_state(func, args[0])
    operator = operator_of(func)
    kind, first = operator.kind, args[0] if args else None
    if kind is Kind.RESHAPING:
        raise RuntimeError(
            f"{func.__name__} would change the shape or the storage of a sharded tensor, which are fixed. Use copy_ "
            "for new values, or change the tensor before set-up."
        )
    if kind is Kind.METADATA:
        return map_type(func(*args, **kwargs), DTensor, mark_sharded)
    written = operator.written(args, kwargs)
    if targets := [tensor for tensor in written if isinstance(tensor, DTensor)]:
        edits.before_edit(is_shared=not all(_IS_GRADIENT in vars(each) for each in targets))
        _note_cleared(targets if func in torch_compat.ZEROING else [])
    if kind is Kind.LISTS:
        return map_type(_each_completed(call_by_kind(func, args, kwargs, written, on_demand)), DTensor, mark_sharded)
    if targets:
        if kind is Kind.POINTWISE and len(written) == 1 and _shard_will_do(targets[0], args, kwargs):
            return _edit_shard(targets[0], func, args, kwargs)
        return _edit_whole(targets, func, args, kwargs)
    if kind is Kind.CONVERSION and func in (Tensor.to, Tensor.type_as) and not isinstance(first, DTensor):
        return func(first, *map_type(args[1:], DTensor, local_tensor), **kwargs)
    if not written and (result := _without_gathering(kind, func, args, kwargs)) is not NotImplemented:
        return result
    return call_on_gathered(func, args, kwargs, on_demand)


def _memory_of_state(func: Callable[[Tensor], Any], tensor: DTensor) -> Any:
    """For writers that read a state dict's memory, as safetensors does. They get that of a whole copy.

    They ask for the storage first. torch asks for the address alone, and knows a DTensor by its being 0.
    """
    if isinstance(tensor, torch.nn.Parameter) or (func is Tensor.data_ptr and _WHOLE not in vars(tensor)):
        return func(tensor)
    if vars(tensor).get(_WHOLE, (None, None))[1] != edits.count:
        vars(tensor)[_WHOLE] = on_demand(tensor).to(tensor.device, copy=True), edits.count
    return func(vars(tensor)[_WHOLE][0])


def _without_gathering(kind: Kind, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """NotImplemented unless the shards will do. All ranks decide alike."""
    tensors = leaves_of_type((args, kwargs), Tensor)
    sharded = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    if kind is Kind.WHOLE or any(not isinstance(t, DTensor) and (t.ndim or t.requires_grad) for t in tensors):
        return NotImplemented
    first = sharded[0]
    if kind is Kind.NEW:
        return func(local_tensor(first), *args[1:], **kwargs)
    if kind is Kind.RANDOM_LIKE:  # or equally seeded ranks would draw the same values for their different rows
        whole = func(local_tensor(first).new_empty(first.shape), *args[1:], **kwargs)
        return mark_sharded(laid_out_like(first, own_part(first, whole).clone()))
    if kind is Kind.CONVERSION:
        result = func(*args, **kwargs)
        if func is Tensor.detach:
            inherit_source(result, first)
            note_alias(first, result)
        elif func is Tensor.cpu and result is not first:
            inherit_source(result, first, is_copy=True)
        return NotImplemented if _is_differentiable(result) else map_type(result, DTensor, _completed)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sharded):
        return NotImplemented
    if kind is Kind.REDUCTION:
        if any(TensorLayout.of(each).leaves_a_rank_empty for each in sharded) or kwargs.get("p") == "nuc":
            return NotImplemented
        if first.dtype not in (torch.bfloat16, torch.float16) or func is torch.stack or kwargs.get("dtype"):
            return map_type(func(*args, **kwargs), DTensor, _completed)
        # One process rounds to 16 bits once, and not after each rank's part.
        args, kwargs = map_type((args, kwargs), DTensor, lambda tensor: tensor.float())
        result = map_type(func(*args, **kwargs), DTensor, _completed)
        return map_type(result, Tensor, lambda t: mark_sharded(t.to(first.dtype)) if t.is_floating_point() else t)
    finds_indices = func is torch.where and len(args) + len(kwargs) == 1
    if finds_indices or _is_partial(first) or not all(_is_laid_out_like(first, tensor) for tensor in sharded):
        return NotImplemented
    args, kwargs = map_type((args, kwargs), DTensor, lambda tensor: local_tensor(tensor).detach())
    return map_type(func(*args, **kwargs), Tensor, lambda local: mark_sharded(laid_out_like(first, local)))


def _completed(result: DTensor) -> Tensor:
    """A sum or norm over shards is the whole tensor's, at once. A single number is an ordinary tensor."""
    if result.ndim == 0:
        return on_demand(result)
    if _is_partial(result):
        whole, mesh = on_demand(result).to(result.device), result.device_mesh
        result = torch_compat.wrap_local(whole, mesh, [Replicate()] * mesh.ndim, whole.shape, whole.stride())
    marked: Tensor = mark_sharded(result)
    return marked


def _each_completed(results: tuple[Tensor, ...] | None) -> tuple[Tensor, ...] | None:
    """The norms of a list of tensors, in one collective for each kind."""
    by_kind = defaultdict(list)
    for result in results or ():
        if isinstance(result, DTensor) and result.ndim == 0 and _is_partial(result):
            by_kind[result.dtype, result.device, result.device_mesh, result.placements].append(result)
    wholes: dict[int, Tensor] = {}
    for alike in by_kind.values():
        stacked = torch.stack(list(map(local_tensor, alike)))
        partial = torch_compat.wrap_local(stacked, alike[0].device_mesh, alike[0].placements, stacked.shape, (1,))
        wholes.update(zip(map(id, alike), on_demand(partial).to(stacked.device), strict=True))
    return results and tuple(wholes.get(id(result), result) for result in results)


def _is_differentiable(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_is_differentiable, result))
    return isinstance(result, DTensor) and result.grad_fn is not None


def _is_partial(tensor: DTensor) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def _is_laid_out_like(first: DTensor, other: Tensor) -> bool:
    layout = (first.shape, first.placements, first.device_mesh)
    return isinstance(other, DTensor) and (other.shape, other.placements, other.device_mesh) == layout


def _local_operand(target: DTensor, operand: Tensor) -> Tensor:
    """The values of `operand` that meet this rank's part of `target`."""
    if _is_laid_out_like(target, operand):
        return local_tensor(operand).detach()
    whole = (on_demand(operand) if isinstance(operand, DTensor) else operand).detach()
    if whole.ndim == 0 and whole.is_cpu:
        return whole
    return (own_part(target, whole.expand(target.shape)) if whole.ndim else whole).to(target.device)


def _shard_will_do(target: DTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Not if `out=` would be resized, as it is when the operands are single numbers."""
    if "out" in kwargs:
        operands = leaves_of_type((args, kwargs | {"out": None}), Tensor)
        if torch.broadcast_shapes(*(operand.shape for operand in operands)) != target.shape:
            return False
    return not _is_partial(target)


@torch.no_grad()
def _edit_shard(target: DTensor, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> DTensor:
    if _IS_GRADIENT in vars(target) and any(model.has_local_gradients for model in living_models):
        args, kwargs = map_type((args, kwargs), Tensor, lambda t: _averaged(t) if t.is_floating_point() else t)
    args, kwargs = map_type((args, kwargs), Tensor, lambda operand: _local_operand(target, operand))
    func(*args, **kwargs)
    return target


@torch.no_grad()
def _edit_whole(targets: list[DTensor], func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Rank 0's result counts, as the operation may draw random numbers."""
    context, wholes = ParallelContext.current(), dict[int, Tensor]()
    context.announce(f"{func.__name__} on a sharded tensor of shape {tuple(targets[0].shape)}", ADVICE)

    def gathered(tensor: DTensor) -> Tensor:
        if id(tensor) not in wholes:
            wholes[id(tensor)] = gather_whole(tensor)
        return wholes[id(tensor)]

    args, kwargs = map_type((args, kwargs), DTensor, gathered)
    result = func(*args, **kwargs)
    originals = {id(wholes[id(target)]): target for target in targets}
    for target in targets:
        if (whole := wholes[id(target)]).shape != target.shape:
            raise RuntimeError(f"{func.__name__} would change the shape of a sharded tensor, which is fixed.")
        context.group(context.dims.model, whole.device).broadcast(whole)
        local_tensor(target).copy_(own_part(target, whole))
    return map_type(result, Tensor, lambda tensor: originals.get(id(tensor), tensor))


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """The loss scaler's one operation. An overflow in any shard must skip the step on every rank."""
    shards = [shard for shard in map(local_tensor, gradients) if shard.numel()]
    if found_inf.is_cpu and any(isinstance(g, DTensor) and g.device_mesh.device_type != "cpu" for g in gradients):
        torch.accelerator.synchronize()  # for offloaded shards, the scaler copies its factor without waiting
    if shards:
        torch_compat.UNSCALE_GRADIENTS(shards, found_inf, inverse_scale)
    context = ParallelContext.current()
    context.announce("unscaling gradients")
    context.group(context.dims.model, found_inf.device).all_reduce(found_inf, "max")
