"""`p.data = x` leaves the old values to whatever was taken from `p.data` before, as when an EMA swaps weights.

FSDP2 needs a parameter's storage to stay, so we copy `x` into it, and move those aliases to a copy of the old values.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep.torch_compat import local_tensor

_ALIASES, _IS_DETACHED = "_lockstep_aliases", "_lockstep_is_detached"


class _Aliases(weakref.WeakValueDictionary[int, Tensor]):
    def __reduce__(self) -> Any:
        return dict, ()


def note_alias(tensor: Tensor, alias: Tensor) -> None:
    """By its local tensor: `Module.to` swaps parameters with their aliases, and refuses one with a weak reference."""
    if isinstance(tensor, nn.Parameter) and not torch.compiler.is_compiling():
        if _ALIASES not in vars(tensor):
            vars(tensor)[_ALIASES] = _Aliases()
        if (local := local_tensor(alias)) is not local_tensor(tensor):
            vars(tensor)[_ALIASES][id(local)] = local


def detach_aliases(tensor: Tensor) -> None:
    own = local_tensor(tensor)
    if aliases := [alias for alias in vars(tensor).pop(_ALIASES, {}).values() if alias is not own]:
        old = own.detach().clone()
        for alias in aliases:
            alias.data, vars(alias)[_IS_DETACHED] = old, True


def is_detached(alias: Tensor) -> bool:
    return _IS_DETACHED in vars(local_tensor(alias))
