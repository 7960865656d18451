"""A unit's call inside a transform of `torch.func`, or with the dual tensors of forward-mode differentiation.

Note [Transforms]
A transform would take FSDP2's buffers for tensors of its own, and FSDP2 cannot see which of a transform's tensors need
a gradient. So the unit's hooks run outside all transforms, and are shown a *token* in place of the inputs. The token is
the number 1, which depends on the inputs for autograd. FSDP2 puts the call's entry on it, and the inputs are multiplied
by it, which every transform can follow. The call has no exit: see Note [Exits].

`grad` and `vjp` run a backward pass of their own, which reads the weights unseen by us. They pin the unit: see Note
[Second-order passes].
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.trees import leaves_of_type

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit

T = TypeVar("T")


def begin_transformed_call(unit: "Unit", begin: Callable[[object, object], Any], inputs: T) -> T:
    """Run `begin`, the hook that takes a call's args and kwargs, on a token. Return the inputs, tied to that token."""
    if get_proxy_mode() is not None and not unit.is_summoned:
        raise RuntimeError(f"{unit.label} is sharded, so torch.func.linearize cannot record it. Use torch.func.jvp.")
    sources = [source for tensor in leaves_of_type(inputs, Tensor) for source in _needing_gradients(tensor)]
    is_differentiated = torch.is_grad_enabled() and torch_compat.in_reverse_mode_transform()
    pins = is_differentiated and not (unit.is_running or unit.is_summoned)
    with torch_compat.outside_transforms():
        tokens = (_token_from(sources),) if sources and torch.is_grad_enabled() else ()
        tokens, _ = begin(tokens, {})
        if pins:
            unit.pin()
    if not tokens:
        return inputs
    (token,) = tokens
    return torch_compat.map_tensors(lambda each: each * token.to(each) if _needing_gradients(each) else each, inputs)


def end_transformed_call(end: Callable[[object], object], output: object) -> object:
    """Run `end`, the hook that takes a call's output, without it. Return the output, copied if it is a weight."""
    if isinstance(output, Tensor):
        base = torch_compat.base_of(torch_compat.unwrapped(output))
        if parameter_of(base) is not base:
            output = output.clone()
    with torch_compat.outside_transforms():
        end(None)
    return output


def _needing_gradients(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors behind an input and its tangent that a later backward pass may reach."""
    ordinary = [torch_compat.unwrapped(each) for each in (tensor, torch_compat.tangent_of(tensor)) if each is not None]
    return [each for each in ordinary if each.requires_grad]


def _token_from(sources: list[Tensor]) -> Tensor:
    """Make the number 1, by adding none of the values of each source to it."""
    token = torch.ones((), device=sources[0].device)
    for source in sources:
        token = token + source.unsqueeze(0)[:0].sum().real
    primal: Tensor = forward_ad.unpack_dual(token).primal  # FSDP2's entry cannot pass a tangent on
    return primal
