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
from collections.abc import Callable
from types import MethodWrapperType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import TensorLayout, laid_out_like, own_part
from lightning_lockstep.sharding.tensors.aliases import detach_aliases, note_alias
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.sharding.tensors.gathering import (
    SOURCE,
    inherit_source,
    on_demand,
    service_of,
    source_of,
    whole_on_cpu,
)
from lightning_lockstep.sharding.tensors.gradients import (
    IS_GRADIENT,
    averaged,
    graph_input_for,
    note_cleared,
    unscale,
    with_gathered_inputs,
)
from lightning_lockstep.sharding.tensors.lists import call_on_mixed_lists
from lightning_lockstep.sharding.tensors.operators import OperatorKind, operator_of
from lightning_lockstep.sharding.tensors.placements import has_layout_of, is_partial
from lightning_lockstep.sharding.tensors.views import WholeView, call_on_gathered
from lightning_lockstep.sharding.tensors.writes import edit_shard, edit_whole, local_operand, shard_will_do
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import leaves_of_type, map_type

# On a tensor of a state dict: its `_WholeMemory`.
_WHOLE = "_lockstep_whole"


T = TypeVar("T")


class ShardedTensor(DTensor):
    """A DTensor that mixes with ordinary tensors, and acts as the whole tensor. See Note [Gather on demand]."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if len(types) > 1 and any(kind is WholeView or getattr(kind, "copies_into_shards", False) for kind in types):
            return NotImplemented  # a view may be written to, and a tensor in a checkpoint reads only the rows it must
        if torch_compat.can_leave_transforms(args, kwargs):  # a transform would hide that the result is sharded
            with torch_compat.outside_transforms():
                return cls.__torch_function__(func, types, args, kwargs)
        with torch_compat.without_subclass_hooks():
            if not isinstance(func, MethodWrapperType):
                return _call(func, args, kwargs or {})
            if func.__name__ == "__set__":
                return _set_attribute(func, *args)
            value = func(*args)
            if not isinstance(value, DTensor):
                return value
            attribute = getattr(func.__self__, "__name__", "")
            if attribute == "grad":
                vars(value)[IS_GRADIENT] = True
            elif attribute == "data":
                note_alias(args[0], value)
                _inherit_being_gradient(value, args[0])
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


def mark_sharded(value: T) -> T:
    """Turn a plain DTensor into a `ShardedTensor`, in place. Any other value stays as it is."""
    if type(value) is DTensor:
        value.__class__ = ShardedTensor  # type: ignore[assignment]
    return value


def _inherit_being_gradient(alias: Tensor, source: Tensor) -> None:
    if IS_GRADIENT in vars(source):
        vars(alias)[IS_GRADIENT] = True


def _set_attribute(setter: Any, target: Tensor, value: Any) -> None:
    """Assign to an attribute of a tensor, with special care for `.grad` and `.data`.

    DTensor would take a whole gradient for a shard, and `.data` would not change the shard that FSDP2 gathers.
    """
    attribute = setter.__self__.__name__
    if attribute not in ("data", "grad") or value is None:
        if attribute == "grad":
            note_cleared([target.grad])
        setter(target, value)
    elif not isinstance(target, DTensor):
        setter(target, on_demand(value))
    elif (value.shape, value.dtype) != (target.shape, target.dtype):
        raise RuntimeError("A sharded parameter cannot change its shape or dtype. Convert the model before set-up.")
    elif attribute == "data":
        detach_aliases(target)
        _call(Tensor.copy_, (target.detach(), value.detach()), {})
    elif has_layout_of(target, value):
        target.grad = value
    else:
        rows = local_operand(target, averaged(value))
        target.grad = laid_out_like(target, rows.clone(memory_format=torch.contiguous_format))


def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a torch function of which some argument is sharded, in the way that its kind of operator needs."""
    if func is torch_compat.UNSCALE_GRADIENTS:
        return unscale(*args)
    if func is torch_compat.COPY_EACH:  # DTensor lacks it
        return [_call(Tensor.copy_, pair, {}) for pair in zip(*args[:2], strict=True)]
    if func is torch_compat.MAX_OF_EACH:  # DTensor's fails on an empty shard
        return [_call(torch.max, (each,), {}) if isinstance(each, DTensor) else each.max() for each in args[0]]
    if func is torch.autograd.grad:
        for service in filter(None, map(service_of, leaves_of_type(args[1], DTensor))):
            service.unit.model.has_local_gradients = True
        return func(args[0], map_type(args[1], DTensor, graph_input_for), *args[2:], **kwargs)
    if func is torch.autograd.backward:
        return func(*args, **with_gathered_inputs(kwargs))
    if func in (Tensor.untyped_storage, Tensor.data_ptr) and SOURCE in vars(args[0]):
        return _memory_of_state(func, args[0])
    operator = operator_of(func)
    kind = operator.kind
    first = args[0] if args else None
    if kind is OperatorKind.RESHAPING:
        raise RuntimeError(
            f"{func.__name__} would change the shape or the storage of a sharded tensor, which are fixed. Use copy_ "
            "for new values, or change the tensor before set-up."
        )
    if kind is OperatorKind.METADATA:
        return map_type(func(*args, **kwargs), DTensor, mark_sharded)
    written = operator.written(args, kwargs)
    targets = [tensor for tensor in written if isinstance(tensor, DTensor)]
    if targets:
        edits.before_edit(is_common=not all(IS_GRADIENT in vars(each) for each in targets))
        if func in torch_compat.ZEROING:
            note_cleared(targets)
    if kind is OperatorKind.LISTS:
        return map_type(
            _each_completed(call_on_mixed_lists(func, args, kwargs, written, on_demand)), DTensor, mark_sharded
        )
    if targets:
        if kind is OperatorKind.POINTWISE and len(written) == 1 and shard_will_do(targets[0], args, kwargs):
            return edit_shard(targets[0], func, args, kwargs)
        return edit_whole(targets, func, args, kwargs)
    if kind is OperatorKind.CONVERSION and func in (Tensor.to, Tensor.type_as) and not isinstance(first, DTensor):
        return func(first, *map_type(args[1:], DTensor, local_tensor), **kwargs)
    if not written:
        result = _without_gathering(kind, func, args, kwargs)
        if result is not NotImplemented:
            return result
    return call_on_gathered(func, args, kwargs, on_demand)


class _WholeMemory(NamedTuple):
    """A gathered copy whose address was handed out, and the count of edits at the gather."""

    values: Tensor
    edit_count: int


def _memory_of_state(func: Callable[[Tensor], object], tensor: DTensor) -> object:
    """Give a writer that reads a state dict's memory, as safetensors does, that of a whole copy.

    Such writers ask for the storage first. torch asks for the address alone, and knows a DTensor by its being 0.
    """
    if isinstance(tensor, torch.nn.Parameter) or (func is Tensor.data_ptr and _WHOLE not in vars(tensor)):
        return func(tensor)
    kept: _WholeMemory | None = vars(tensor).get(_WHOLE)
    if kept is None or kept.edit_count != edits.count:
        kept = _WholeMemory(on_demand(tensor).to(tensor.device, copy=True), edits.count)
        vars(tensor)[_WHOLE] = kept
    return func(kept.values)


def _without_gathering(
    kind: OperatorKind, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a function that writes nothing on the shards, or return NotImplemented if they will not do.

    All ranks decide alike.
    """
    tensors = leaves_of_type((args, kwargs), Tensor)
    sharded = [tensor for tensor in tensors if isinstance(tensor, DTensor)]
    if kind is OperatorKind.WHOLE or any(not isinstance(t, DTensor) and (t.ndim or t.requires_grad) for t in tensors):
        return NotImplemented
    first = sharded[0]
    if kind is OperatorKind.NEW:
        return func(local_tensor(first), *args[1:], **kwargs)
    if kind is OperatorKind.RANDOM_LIKE:  # or equally seeded ranks would draw the same values for their different rows
        whole = func(local_tensor(first).new_empty(first.shape), *args[1:], **kwargs)
        return mark_sharded(laid_out_like(first, own_part(first, whole).clone()))
    if kind is OperatorKind.CONVERSION:
        result = func(*args, **kwargs)
        if func is Tensor.detach:
            inherit_source(result, first)
            note_alias(first, result)
            _inherit_being_gradient(result, first)
        elif func is Tensor.cpu and result is not first:
            inherit_source(result, first, is_copy=True)
        return NotImplemented if _is_differentiable(result) else map_type(result, DTensor, _completed)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sharded):
        return NotImplemented
    if kind is OperatorKind.REDUCTION:
        if any(TensorLayout.of(each).leaves_a_rank_empty for each in sharded) or kwargs.get("p") == "nuc":
            return NotImplemented
        if first.dtype not in (torch.bfloat16, torch.float16) or func is torch.stack or kwargs.get("dtype"):
            return map_type(func(*args, **kwargs), DTensor, _completed)
        # One process rounds to 16 bits once, and not after each rank's part.
        args, kwargs = map_type((args, kwargs), DTensor, lambda tensor: tensor.float())
        result = map_type(func(*args, **kwargs), DTensor, _completed)
        return map_type(result, Tensor, lambda t: mark_sharded(t.to(first.dtype)) if t.is_floating_point() else t)
    finds_indices = func is torch.where and len(args) + len(kwargs) == 1
    if finds_indices or is_partial(first) or not all(has_layout_of(first, tensor) for tensor in sharded):
        return NotImplemented
    args, kwargs = map_type((args, kwargs), DTensor, lambda tensor: local_tensor(tensor).detach())
    return map_type(func(*args, **kwargs), Tensor, lambda local: mark_sharded(laid_out_like(first, local)))


def _completed(result: DTensor) -> Tensor:
    """Finish a sum or a norm over shards, so that it is the whole tensor's. A single number becomes plain."""
    if result.ndim == 0:
        return on_demand(result)
    if is_partial(result):
        whole, mesh = on_demand(result).to(result.device), result.device_mesh
        result = torch_compat.wrap_local(whole, mesh, [Replicate()] * mesh.ndim, whole.shape, whole.stride())
    return mark_sharded(result)


def _each_completed(results: tuple[Tensor, ...] | None) -> tuple[Tensor, ...] | None:
    """Finish the norms of a list of tensors, in one collective for all that are alike."""
    by_layout = defaultdict(list)
    for result in results or ():
        if isinstance(result, DTensor) and result.ndim == 0 and is_partial(result):
            by_layout[result.dtype, result.device, result.device_mesh, result.placements].append(result)
    wholes: dict[int, Tensor] = {}
    for alike in by_layout.values():
        stacked = torch.stack(list(map(local_tensor, alike)))
        partial = torch_compat.wrap_local(stacked, alike[0].device_mesh, alike[0].placements, stacked.shape, (1,))
        wholes.update(zip(map(id, alike), on_demand(partial).to(stacked.device), strict=True))
    return results and tuple(wholes.get(id(result), result) for result in results)


def _is_differentiable(result: object) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_is_differentiable, result))
    return isinstance(result, DTensor) and result.grad_fn is not None
