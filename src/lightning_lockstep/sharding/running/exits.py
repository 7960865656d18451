"""Makes sure that a backward pass finds a unit gathered, by whichever tensor it comes in.

Note [Exits]
FSDP2 gathers a unit when the backward pass reaches its output. But a hook, an attribute or a list may have kept another
tensor of the unit, whose nodes would then read freed memory. So each output passes through one last node, its exit.
Autograd runs newer nodes first, which puts the exit, and so the gather, before every other node of the unit.

That leaves a backward pass that enters a unit but none of its exits, because the output is not part of the loss.
`Backward` asks autograd for those units before the pass runs its first node, and gathers them at once.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.running.passes import Pass
from lightning_lockstep.sharding.running.weights import parameter_of

EXIT_NODE = "_ExitBackward"
_MAX_DEPTH = 6
_ATOMS = (type(None), bool, int, float, str, nn.Module, type)


class _Exit(torch.autograd.Function):
    """It changes no value and copies nothing."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, in_place: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        if not in_place:
            return tensor.detach()
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def lead_out(forward: Pass, output: Any) -> tuple[Any, list[Tensor]]:
    """Give each tensor in a pass's output its exit. Returns the output, and the tensors in it that have one."""
    reach = functools.partial(forward.unit.model.backward.reach_exit, forward)
    done: dict[int, tuple[Tensor, Tensor]] = {}

    def through_exit(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = tensor, _through_exit(forward, tensor, reach)
        return done[id(tensor)][1]

    output = _map_tensors(through_exit, output)
    return output, [tensor for _, tensor in done.values() if tensor.grad_fn is not None]


def _through_exit(forward: Pass, tensor: Tensor, reach: Callable[[Tensor], None]) -> Tensor:
    base = torch_compat.base_of(tensor)
    if parameter_of(base) is not base:  # a gathered weight, whose memory is about to go
        tensor = base = tensor.clone()
    if tensor.grad_fn is None or not torch.is_grad_enabled():
        return tensor
    if tensor is base:
        # It stays the tensor that a hook may have kept, so that a later edit in place reaches both.
        with torch_compat.keeping_write_count(tensor):
            _Exit.apply(tensor, True)
    else:
        # An edit in place would take the node off a view.
        tensor = _Exit.apply(tensor, False)
    forward.exits.append(weakref.ref(tensor.grad_fn))
    tensor.register_hook(reach)
    return tensor


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any, depth: int = 0) -> Any:
    """Replace the tensors in containers and plain objects. Only tuples are built anew, and only if they must be."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _ATOMS) or depth == _MAX_DEPTH:
        return value
    if isinstance(value, tuple):
        items = [_map_tensors(function, item, depth + 1) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(type(value), "_make", type(value))(items)

    put: Callable[[Any, Any], None]
    if isinstance(value, list):
        entries, put = list(enumerate(value)), value.__setitem__
    elif isinstance(value, MutableMapping):
        entries, put = list(value.items()), value.__setitem__
    else:
        entries, put = _attributes(value), functools.partial(object.__setattr__, value)
    for key, item in entries:
        if (new := _map_tensors(function, item, depth + 1)) is not item:
            put(key, new)
    return value


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    if dataclasses.is_dataclass(value):  # it may have slots
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).items())
