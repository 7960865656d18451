"""Storage for the tensors of a model that was built on the meta device."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from lightning_lockstep.sharding.setup.replacements import named_tensors, note_replacement
from lightning_lockstep.torch_compat import local_tensor


def allocate(
    root: nn.Module, names: Collection[str], device_for: Callable[[Tensor], torch.device], mark_unwritten: bool = True
) -> None:
    """Replace the named meta tensors by ones with storage. For `mark_unwritten`, see Note [Unwritten tensors]."""
    made: dict[Tensor, Tensor] = {}
    for name, old in named_tensors(root).items():
        if name not in names or not old.is_meta:
            continue
        if old not in made:
            new = torch.empty_like(old.detach(), device=device_for(old))
            if mark_unwritten:
                local_tensor(new).fill_(torch.nan if new.is_floating_point() else 0)
            made[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            note_replacement(old, made[old])
        owner, _, attribute = name.rpartition(".")
        setattr(root.get_submodule(owner), attribute, made[old])
