"""What code gets that asks a sharded tensor for its storage or its address."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.sharding.tensors.gathering import on_demand

# On a tensor of a state dict: its `_WholeMemory`.
_WHOLE = "_lockstep_whole"


class _WholeMemory(NamedTuple):
    """A gathered copy whose address was handed out, and the count of edits at the gather."""

    values: Tensor
    edit_count: int


def memory_of_state(func: Callable[[Tensor], object], tensor: DTensor) -> object:
    """Give a writer that reads a state dict's memory, as safetensors does, that of a whole copy.

    Such writers ask for the storage first. torch asks for the address alone, and knows a DTensor by its being 0.
    """
    is_for_torch = isinstance(tensor, torch.nn.Parameter) or torch.compiler.is_compiling()
    if is_for_torch or (func is Tensor.data_ptr and _WHOLE not in vars(tensor)):
        return func(tensor)
    kept: _WholeMemory | None = vars(tensor).get(_WHOLE)
    if kept is None or kept.edit_count != edits.count:
        kept = _WholeMemory(on_demand(tensor).to(tensor.device, copy=True), edits.count)
        vars(tensor)[_WHOLE] = kept
    return func(kept.values)
