"""Sharded parameters that behave as whole ones when code uses them outside their unit's forward pass.

Note [Gather on demand]
FSDP2 gathers a unit while the unit runs. Code that calls a layer inside it directly, or reads a weight in a custom
method, meets a DTensor, which refuses to mix with ordinary tensors. Ours gathers itself for that one operation, and its
gradient is averaged over the ranks like any other. Pointwise operations and conversions among shards stay sharded, so
optimizers and weight averaging gather nothing. Whatever an operation writes to a gathered copy goes back to the shards:
we know of it from the operator's schema, or else from the copy's write count. What cannot go back raises.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from types import MethodWrapperType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import TensorLayout, laid_out_like, own_part
from lightning_lockstep.sharding.tensors.aliases import detach_alias, detach_aliases, note_alias
from lightning_lockstep.sharding.tensors.devices import is_offloaded
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.sharding.tensors.gathering import (
    announce_reading,
    describe,
    is_at_hand,
    on_demand,
    service_of,
    source_of,
    whole_on_cpu,
)
from lightning_lockstep.sharding.tensors.gradients import (
    IS_GRADIENT,
    averaged,
    complete_gradients,
    note_cleared,
    own_gradients,
    unscale,
    with_gathered_inputs,
)
from lightning_lockstep.sharding.tensors.lists import call_on_mixed_lists
from lightning_lockstep.sharding.tensors.memory import memory_of_state
from lightning_lockstep.sharding.tensors.operators import OperatorKind, operator_of
from lightning_lockstep.sharding.tensors.origins import note_computed, note_gradient, note_kept, origin_of, share_origin
from lightning_lockstep.sharding.tensors.placements import has_layout_of, is_partial
from lightning_lockstep.sharding.tensors.views import WholeView, call_on_gathered
from lightning_lockstep.sharding.tensors.whole import gather_whole
from lightning_lockstep.sharding.tensors.writes import (
    edit_shard,
    edit_whole,
    local_operand,
    note_written,
    shard_will_do,
    wait_for_readers,
)
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import leaves_of_type, map_type

# On a sharded parameter: the subclass of `nn.Parameter` that it had when it was whole.
WHOLE_CLASS = "_lockstep_class"

_SUMS_AND_NORMS = (Tensor.sum, torch.sum, Tensor.norm, torch.norm, torch.linalg.vector_norm)

T = TypeVar("T")


class ShardedTensor(DTensor):
    """A DTensor that mixes with ordinary tensors, and acts as the whole tensor. See Note [Gather on demand]."""

    __slots__ = ()

    @classmethod
    @torch_compat.never_compiled  # dynamo would take the getter of one attribute for that of another
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if len(types) > 1 and any(map(_goes_first, types)):
            return NotImplemented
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
                note_gradient(value, args[0])
            elif attribute == "data":
                _note_alias(value, args[0])
            return call_on_gathered(func, args, {}) if _is_differentiable(value) else mark_sharded(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            copied = _as_sharded_parameter(copied)
        ours = [name for name in vars(self) if name.startswith("_lockstep") and name != WHOLE_CLASS]
        left_out = {*ours, *torch_compat.content_attributes(self)}
        vars(copied).update({name: value for name, value in vars(self).items() if name not in left_out})
        memo[id(self)] = copied
        return copied

    def __reduce_ex__(self, protocol: Any) -> Any:
        return whole_on_cpu(self).__reduce_ex__(protocol)

    def full_tensor(self, **options: Any) -> Tensor:
        """DTensor's own would make a collective that the other ranks know nothing of."""
        if options or (torch.is_grad_enabled() and self.requires_grad):
            return DTensor.full_tensor(self, **options)
        return on_demand(self)


class _ParameterMembers:
    """What a sharded parameter has beyond the members of a `ShardedTensor`."""

    __class__ = ShardedTensor  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        """Find what the user's subclass of `nn.Parameter` adds to it."""
        kind = vars(self).get(WHOLE_CLASS)
        if kind is None or not hasattr(kind, name):
            raise AttributeError(f"A sharded parameter has no attribute {name!r}.")
        member = inspect.getattr_static(kind, name)
        return member.__get__(self, kind) if hasattr(member, "__get__") else member


# The class of a parameter while it is sharded. See Note [Same object].
if TYPE_CHECKING:
    ShardedParameter = ShardedTensor
else:
    _members = torch_compat.members_without_slots(DTensor, ShardedTensor, _ParameterMembers)
    ShardedParameter = type("ShardedParameter", (Tensor,), _members | {"__module__": __name__})


def _as_sharded_parameter(tensor: Tensor) -> Tensor:
    """Move a new DTensor's contents into an object that can become a plain tensor later."""
    moved = torch.empty(0, device="cpu")
    with torch_compat.without_subclass_hooks():
        vars(moved).update(vars(tensor) | torch_compat.content_attributes(tensor))
        torch_compat.move_contents(tensor, moved, ShardedParameter)
    return moved


def _goes_first(kind: type) -> bool:
    """Whether another type in a call must have its say before we do.

    A view may be written to, a tensor in a checkpoint reads only the rows that it must, and what is no tensor yet, such
    as Lightning's lazily loaded one, must become one.
    """
    return kind is WholeView or getattr(kind, "copies_into_shards", False) or not issubclass(kind, Tensor)


def mark_sharded(value: T) -> T:
    """Turn a plain DTensor into a `ShardedTensor`, in place. Any other value stays as it is."""
    if type(value) is DTensor:
        value.__class__ = ShardedTensor  # type: ignore[assignment]
    return value


def _note_alias(alias: Tensor, source: Tensor) -> None:
    """Note that `alias` has the memory of `source`."""
    note_alias(source, alias)
    share_origin(alias, source)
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
        if attribute == "requires_grad":
            _pass_settings_on(target)
    elif not isinstance(target, DTensor):
        setter(target, on_demand(value))
    elif (value.shape, value.dtype) != (target.shape, target.dtype):
        raise RuntimeError("A sharded parameter cannot change its shape or dtype. Convert the model before set-up.")
    elif attribute == "data":
        _assign_data(target, value)
    elif has_layout_of(target, value):
        target.grad = value
    else:
        rows = local_operand(target, averaged(value))
        target.grad = laid_out_like(target, rows.clone(memory_format=torch.contiguous_format))


@torch.no_grad()
def _assign_data(target: DTensor, value: Tensor) -> None:
    """Copy `value` into `target`, and leave the old values to the other tensors that had its memory."""
    service = source_of(target)
    if service is not None:
        service.unit.references.update_shard(service)
    if service is None or service.parameter is target:
        detach_aliases(target)
    else:
        detach_alias(target)
    _call(Tensor.copy_, (target, value), {})


def _pass_settings_on(tensor: Tensor) -> None:
    service = service_of(tensor)
    if service is not None:
        service.unit.references.update_settings(service)


def _call(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a torch function of which some argument is sharded, in the way that its kind of operator needs."""
    if func is torch_compat.UNSCALE_GRADIENTS:
        return unscale(*args)
    if func is torch_compat.COPY_EACH:  # DTensor lacks it
        return [_call(Tensor.copy_, pair, {}) for pair in zip(*args[:2], strict=True)]
    if func is torch_compat.MAX_OF_EACH:  # DTensor's fails on an empty shard
        return [_call(torch.max, (each,), {}) if isinstance(each, DTensor) else each.max() for each in args[0]]
    if func is torch.autograd.grad:
        return own_gradients(*args, **kwargs)
    if func is torch.autograd.backward:
        return func(*args, **with_gathered_inputs(kwargs))
    if func in (Tensor.untyped_storage, Tensor.data_ptr) and origin_of(args[0]) is not None:
        return memory_of_state(func, args[0])
    if func in (Tensor.requires_grad_, Tensor.register_hook):
        result = func(*args, **kwargs)
        _pass_settings_on(args[0])
        return result
    operator = operator_of(func)
    kind = operator.kind
    if kind is OperatorKind.RESHAPING:
        raise RuntimeError(
            f"{func.__name__} would change the shape or the storage of a sharded tensor, which are fixed. Use copy_ "
            "for new values, or change the tensor before set-up."
        )
    if kind is OperatorKind.METADATA:
        return map_type(func(*args, **kwargs), DTensor, mark_sharded)

    operands = leaves_of_type((args, kwargs), DTensor)
    if func not in torch_compat.ZEROING and func is not Tensor.detach:
        complete_gradients(operands)

    # See Note [One weight].
    services = [service for service in map(source_of, operands) if service is not None]
    if any(service.summoned is not None for service in services):
        args, kwargs = map_type((args, kwargs), DTensor, _summoned_or_itself)
        return _call_if_sharded(func, args, kwargs)
    for service in services:
        service.unit.references.update_shard(service)

    written = operator.written(args, kwargs)
    targets = [tensor for tensor in written if isinstance(tensor, DTensor)]
    if not targets:
        return _run(kind, func, args, kwargs, written)
    edited = [service for service in map(source_of, targets) if service is not None]
    if edited:
        edited[0].unit.references.announce_edit(edited[0])
    wait_for_readers(func, targets[0])
    edits.before_edit(is_common=any(map(_may_be_weight, targets)))
    if func in torch_compat.ZEROING:
        note_cleared(targets)
    result = _run(kind, func, args, kwargs, written)
    note_written(targets, operands)
    for service in edited:
        service.unit.references.update_copy(service)
    return result


def _may_be_weight(tensor: Tensor) -> bool:
    """Whether a unit may gather it. That rules out a gradient, and what is known to be a copy."""
    origin = origin_of(tensor)
    return IS_GRADIENT not in vars(tensor) and (origin is None or origin.service is not None)


def _summoned_or_itself(tensor: DTensor) -> Tensor:
    service = source_of(tensor)
    if service is None or service.summoned is None:
        return tensor
    return service.summoned if tensor is service.parameter else service.summoned.detach()


def _call_if_sharded(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _call(func, args, kwargs) if leaves_of_type((args, kwargs), DTensor) else func(*args, **kwargs)


def _run(
    kind: OperatorKind, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor]
) -> Any:
    """Run a function that reads or writes values: on the shards if they will do, and else on gathered copies."""
    first = args[0] if args else None
    targets = [tensor for tensor in written if isinstance(tensor, DTensor)]
    if kind is OperatorKind.LISTS:
        return _run_on_lists(func, args, kwargs, written)
    if targets:
        if kind is OperatorKind.POINTWISE and len(written) == 1 and shard_will_do(targets[0], args, kwargs):
            return edit_shard(targets[0], func, args, kwargs)
        return edit_whole(targets, func, args, kwargs)
    if kind is OperatorKind.CONVERSION and func in (Tensor.to, Tensor.type_as) and not isinstance(first, DTensor):
        return func(first, *map_type(args[1:], DTensor, local_tensor), **kwargs)
    if not written:
        result = _without_gathering(kind, func, args, kwargs)
        if result is not NotImplemented:
            note_computed(result, func, args, kwargs)
            return result
    return call_on_gathered(func, args, kwargs)


def _run_on_lists(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor]
) -> tuple[Tensor, ...] | None:
    results = call_on_mixed_lists(func, args, kwargs, written, on_demand)
    if results is None or written:
        return map_type(results, DTensor, mark_sharded)  # type: ignore[no-any-return]
    sharded = leaves_of_type((args, kwargs), DTensor)
    if any(isinstance(result, DTensor) and is_partial(result) for result in results):
        if announce_reading(f"{func.__name__} of {len(sharded)} sharded tensors", sharded):
            results = _each_completed(results)
        else:  # one at a time, so that they need not all be whole at once
            wholes = (on_demand(each).to(each.device) if isinstance(each, DTensor) else each for each in args[0])
            return tuple(func([whole], *args[1:], **kwargs)[0] for whole in wholes)
    for result in leaves_of_type(results, DTensor):
        note_kept(mark_sharded(result), func.__name__, sharded[:1])
    return results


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
        drawn: Any = mark_sharded(laid_out_like(first, own_part(first, whole).clone()))
        note_kept(drawn, func.__name__, sharded)
        return drawn
    if kind is OperatorKind.CONVERSION:
        result = func(*args, **kwargs)
        if func is Tensor.cpu and is_offloaded(first) and not isinstance(first, torch.nn.Parameter):
            result = result.clone()  # as it is a copy on one device
        if func is Tensor.detach:
            _note_alias(result, first)
            if type(first) is ShardedParameter and not torch.compiler.is_compiling():
                return _as_sharded_parameter(result)  # `nn.Parameter` insists that `detach` keeps the class
        if _is_differentiable(result):
            return NotImplemented
        return map_type(result, DTensor, lambda each: _completed(each, on_demand))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sharded):
        return NotImplemented
    if kind is OperatorKind.REDUCTION:
        if any(TensorLayout.of(each).leaves_a_rank_empty for each in sharded) or kwargs.get("p") == "nuc":
            return NotImplemented
        if TensorLayout.of(first).is_sliced and func not in _SUMS_AND_NORMS:
            return NotImplemented  # DTensor may redistribute for the others, which it gets wrong for uneven slices
        if first.device.type != first.device_mesh.device_type and func not in _SUMS_AND_NORMS:
            return NotImplemented  # DTensor may gather for the others, with a backend that takes no CPU tensors
        if all(map(is_at_hand, sharded)) or not announce_reading(f"{func.__name__} of {describe(first)}", sharded):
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


def _completed(result: DTensor, gather: Callable[[DTensor], Tensor] = gather_whole) -> Tensor:
    """Finish a sum or a norm over shards, so that it is the whole tensor's. A single number becomes plain."""
    if result.ndim == 0:
        return gather(result).to(result.device)
    if is_partial(result):
        whole, mesh = gather(result).to(result.device), result.device_mesh
        result = torch_compat.wrap_local(whole, mesh, [Replicate()] * mesh.ndim, whole.shape, whole.stride())
    return mark_sharded(result)


def _each_completed(results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Finish the norms of a list of tensors, in one collective for all that are alike."""
    by_layout = defaultdict(list)
    for result in results:
        if isinstance(result, DTensor) and result.ndim == 0 and is_partial(result):
            by_layout[result.dtype, result.device, result.device_mesh, result.placements].append(result)
    wholes: dict[int, Tensor] = {}
    for alike in by_layout.values():
        stacked = torch.stack(list(map(local_tensor, alike)))
        partial = torch_compat.wrap_local(stacked, alike[0].device_mesh, alike[0].placements, stacked.shape, (1,))
        wholes.update(zip(map(id, alike), gather_whole(partial).to(stacked.device), strict=True))
    return tuple(wholes.get(id(result), result) for result in results)


def _is_differentiable(result: object) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_is_differentiable, result))
    return isinstance(result, DTensor) and result.grad_fn is not None
