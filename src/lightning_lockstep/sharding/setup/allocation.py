"""Storage for the tensors of a model that was built on the meta device."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from lightning_lockstep.sharding.tensors.identity import become
from lightning_lockstep.torch_compat import local_tensor


def named_tensors(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    """The module's parameters and buffers, by name. Tied ones appear under each of their names."""
    parameters = module.named_parameters(recurse=recurse, remove_duplicate=False)
    buffers = module.named_buffers(recurse=recurse, remove_duplicate=False)
    return dict((*parameters, *buffers))


def allocate(
    root: nn.Module, names: Collection[str], device_for: Callable[[Tensor], torch.device], mark_unwritten: bool = True
) -> None:
    """Give the named meta tensors storage, in place. For `mark_unwritten`, see Note [Unwritten tensors]."""
    for name, tensor in named_tensors(root).items():
        if name not in names or not tensor.is_meta:
            continue
        new = torch.empty_like(tensor.detach(), device=device_for(tensor))
        if mark_unwritten:
            local_tensor(new).fill_(torch.nan if new.is_floating_point() else 0)
        become(tensor, nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new)
