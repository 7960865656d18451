"""State that changes only if the optimizer gets to see the gradient that changed it."""

from collections.abc import Collection

import torch
from torch import Tensor


class Ledger:
    """Tensors by parameter name. A backward pass writes drafts, which count once `commit` accepts them.

    An inf in the last bucket voids the first bucket's work too, so nothing may be overwritten before the end.
    """

    def __init__(self) -> None:
        self.committed: dict[str, Tensor] = {}
        self._drafts: dict[str, Tensor] = {}
        self._spares: dict[str, Tensor] = {}

    def latest(self, name: str) -> Tensor:
        """A parameter can be reduced twice in one backward pass: then its draft."""
        return self._drafts.get(name, self.committed[name])

    def draft(self, name: str) -> Tensor:
        """Memory for the next value, shaped like the committed one. It is reused, as fresh pages are slow on CPU."""
        if name not in self._drafts:
            like, spare = self.committed[name], self._spares.pop(name, None)
            if spare is None or (spare.shape, spare.dtype, spare.device) != (like.shape, like.dtype, like.device):
                spare = torch.empty_like(like)
            self._drafts[name] = spare
        return self._drafts[name]

    def commit(self, valid: Tensor, unused: Collection[str]) -> None:
        """Accept the drafts, but for those in `unused`, if the 0-dimensional `valid` is true."""
        for name in [name for name in self._drafts if name not in unused]:
            old, new = self.committed[name], self._drafts[name]
            if not _free_to_read(valid):
                torch.where(valid, new, old, out=old)
            elif valid:
                self.committed[name], self._drafts[name] = new, old
        self.discard()

    def discard(self) -> None:
        self._spares.update(self._drafts)
        self._drafts.clear()


def _free_to_read(flag: Tensor) -> bool:
    """On CPU a look at the flag saves a pass over memory. Anywhere else it would make the host wait."""
    return flag.device.type == "cpu"
