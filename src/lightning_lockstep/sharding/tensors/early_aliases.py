"""Keeps the tensors that shared a parameter's memory before it was sharded one with it.

`p.data`, `p.detach()` and the values of a state dict are such aliases. Each keeps the whole values, and becomes a
`WholeView` of its parameter. As on one device, a move of the parameter to another device ends the tie.
"""

import contextlib
import gc
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.sharding.tensors.views import GatheredCopy


class EarlyAliases:
    """The aliases of a module's parameters. Most models have none, and then nothing is searched."""

    def __init__(self, root: nn.Module) -> None:
        shared = [parameter for parameter in root.parameters() if _may_have_aliases(parameter)]
        self._by_storage: dict[UntypedStorage, list[Tensor]] = {each.untyped_storage(): [] for each in shared}
        if not shared:
            return
        buffers = set(map(id, root.buffers()))
        for each in gc.get_objects():  # nothing else leads from memory to its tensors
            if type(each) is Tensor and not each.requires_grad and id(each) not in buffers:
                with contextlib.suppress(RuntimeError):  # it has no storage
                    self._by_storage.get(each.untyped_storage(), []).append(each)

    @contextlib.contextmanager
    def following(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Tie the aliases to the parameters that are sharded inside."""
        ties = []
        for parameter in filter(_may_have_aliases, parameters if self._by_storage else ()):
            aliases = self._by_storage.pop(parameter.untyped_storage(), [])
            ties.append((GatheredCopy(parameter, parameter.data), aliases))
        yield
        for copy, aliases in ties:
            for alias in aliases:
                copy.add_view(alias)


def _may_have_aliases(parameter: Tensor) -> bool:
    """Whether it fills its memory, and is not the only tensor there."""
    if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.layout != torch.strided:
        return False
    return torch_compat.has_other_users(parameter) and parameter.nbytes == parameter.untyped_storage().nbytes()
