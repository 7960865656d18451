"""Weights whose first values nothing explains. They are an error only if no checkpoint replaces them in time."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.setup.allocation import named_tensors
from lightning_lockstep.torch_compat import local_tensor


def refuse_unless_loaded(root: nn.Module, errors: Mapping[str, str]) -> None:
    """Fill the named tensors with NaN, and raise a tensor's error in the first forward pass that finds any left."""
    tensors = named_tensors(root)
    check = _Check([(tensors[name], error) for name, error in errors.items()])
    for tensor, error in check.awaited:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise RuntimeError(error)
        local_tensor(tensor).data.fill_(torch.nan)
    awaited = {id(tensor) for tensor, _ in check.awaited}
    for module in root.modules() if awaited else ():
        if not awaited.isdisjoint(map(id, module.parameters())):
            check.hooks.append(module.register_forward_pre_hook(check, prepend=True))


class _Check:
    """A forward hook that removes itself from all its modules once it has passed."""

    def __init__(self, awaited: list[tuple[Tensor, str]]) -> None:
        self.awaited = awaited
        self.hooks: list[torch.utils.hooks.RemovableHandle] = []

    @torch_compat.never_compiled
    def __call__(self, module: nn.Module, args: object) -> None:
        for tensor, error in self.awaited:
            with torch_compat.without_subclass_hooks():
                is_unwritten = bool(local_tensor(tensor).detach().isnan().any())
            if is_unwritten:
                raise RuntimeError(f"{error} Or load a checkpoint before the first forward pass.")
        for hook in self.hooks:
            hook.remove()
