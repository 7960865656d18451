"""`p.data = x` leaves the old values to whatever was taken from `p.data` before, as when an EMA swaps weights.

FSDP2 needs a parameter's storage to stay, so we copy `x` into it, and move those aliases to a copy of the old values.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat

_ALIASES = "_lockstep_aliases"


class _Aliases(weakref.WeakValueDictionary[int, Tensor]):
    def __reduce__(self) -> Any:
        return dict, ()


def note_alias(tensor: Tensor, alias: Tensor) -> None:
    if isinstance(tensor, nn.Parameter) and not torch.compiler.is_compiling():
        if _ALIASES not in vars(tensor):
            vars(tensor)[_ALIASES] = _Aliases()
        vars(tensor)[_ALIASES][id(alias)] = alias


def detach_aliases(tensor: Tensor) -> list[Tensor]:
    """Returns them."""
    if aliases := list(vars(tensor).pop(_ALIASES, {}).values()):
        old = torch_compat.local_tensor(tensor).detach().clone()
        for alias in aliases:
            if isinstance(alias, DTensor):
                torch_compat.set_local_tensor(alias, old)
            else:
                alias.data = old
    return aliases
