"""Lets a backward pass tell us when it reaches the outputs of a unit's call.

Note [Exits]
FSDP2 gathers a unit when the backward pass reaches its output. But a hook, an attribute or a list may have kept another
tensor of the unit, whose nodes would then read freed memory. We rely on autograd's order instead: of the nodes that one
thread has made, it runs the newer ones first.

Usually a call's output is its newest tensor. It then passes through one last node, its *exit*, which runs before all
other nodes of the call. Any other output stays on its own node, because it may have other users: moving it would hide
their gradients from the hooks on it. A call that a backward pass enters by no exit is gathered a little earlier: right
after the call that followed it is over, or else when the pass begins. `route.py` finds those calls.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.running.calls import UnitCall
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.trees import graph_tensors

EXIT_NODE = "_ExitBackward"


class _Exit(torch.autograd.Function):
    """The last node of a call. It works in place, so the output stays the tensor that a hook may have kept."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, reach: Callable[[], None]) -> Tensor:
        ctx.reach = reach
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        ctx.reach()
        return gradient, None


def detach_from_weights(output: object) -> object:
    """Copy an output that is a gathered weight or a view of one, because that memory is about to go."""
    if not isinstance(output, Tensor):
        return output
    base = torch_compat.base_of(output)
    return output if parameter_of(base) is base else output.clone()


def watch_outputs(call: UnitCall, output: object) -> None:
    """Give the output an exit if it can have one, and a hook otherwise."""
    reach = functools.partial(call.unit.model.backward.reach, call)
    for tensor in graph_tensors(output):
        if call.entry is not None and call.exit is None and _can_have_exit(tensor):
            with torch_compat.keeping_write_count(tensor):
                _Exit.apply(tensor, reach)
            call.exit = weakref.ref(tensor.grad_fn)
        else:
            tensor.register_hook(lambda _: reach())


def _can_have_exit(tensor: Tensor) -> bool:
    is_view = torch_compat.base_of(tensor) is not tensor
    return not is_view and torch_compat.is_newest_node(tensor.grad_fn)
