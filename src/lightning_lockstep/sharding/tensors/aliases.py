"""Keeps track of the tensors that were taken from a parameter's `.data`, so that assigning to `.data` spares them.

In torch, `p.data = x` leaves the old values to such aliases, and an EMA that swaps weights relies on it. FSDP2 needs a
parameter's storage to stay. So we copy `x` into it, and first move the aliases to a copy of the old values.
"""

import weakref

import torch
from torch import Tensor, nn

from lightning_lockstep.torch_compat import local_tensor

_ALIASES = "_lockstep_aliases"
_IS_DETACHED = "_lockstep_is_detached"


class _Aliases(weakref.WeakValueDictionary[int, Tensor]):
    """A parameter's aliases, by their id. A pickle of it is empty."""

    def __reduce__(self) -> tuple[object, ...]:
        return dict, ()


def note_alias(tensor: Tensor, alias: Tensor) -> None:
    """Remember that `alias` has the memory of `tensor`, if that is a parameter.

    We refer to its local tensor: `Module.to` swaps parameters with their aliases, and refuses one with a weak
    reference.
    """
    if isinstance(tensor, nn.Parameter) and not torch.compiler.is_compiling():
        if _ALIASES not in vars(tensor):
            vars(tensor)[_ALIASES] = _Aliases()
        local = local_tensor(alias)
        if local is not local_tensor(tensor):
            vars(tensor)[_ALIASES][id(local)] = local


def detach_aliases(tensor: Tensor) -> None:
    """Move the aliases of `tensor` to a copy of its values, because those are about to be overwritten."""
    own = local_tensor(tensor)
    aliases = [alias for alias in vars(tensor).pop(_ALIASES, {}).values() if alias is not own]
    if aliases:
        old = own.detach().clone()
        for alias in aliases:
            alias.data = old
            vars(alias)[_IS_DETACHED] = True


def detach_alias(alias: Tensor) -> None:
    """Move one sharded alias to a copy of its values."""
    local = local_tensor(alias)
    local.data = local.detach().clone()
    vars(local)[_IS_DETACHED] = True


def is_detached(alias: Tensor) -> bool:
    return _IS_DETACHED in vars(local_tensor(alias))
