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
        """The draft if there is one, as when a backward pass reduces a parameter twice, or else the committed value."""
        return self._drafts.get(name, self.committed[name])

    def draft(self, name: str) -> Tensor:
        """Memory for the next value, shaped like the committed one. It is reused, as fresh pages are slow on CPU."""
        if name not in self._drafts:
            like = self.committed[name]
            spare = self._spares.pop(name, None)
            if spare is None or (spare.shape, spare.dtype, spare.device) != (like.shape, like.dtype, like.device):
                spare = torch.empty_like(like)
            self._drafts[name] = spare
        return self._drafts[name]

    def commit(self, valid: Tensor, unused: Collection[str]) -> None:
        """Accept the drafts, but for those in `unused`, if the 0-dimensional `valid` is true."""
        for name in [name for name in self._drafts if name not in unused]:
            old = self.committed[name]
            new = self._drafts[name]
            if not _free_to_read(valid):
                torch.where(valid, new, old, out=old)
            elif valid:
                self.committed[name] = new
                self._drafts[name] = old
        self.discard()

    def discard(self) -> None:
        """Drop the drafts, and keep their memory for the next ones."""
        self._spares.update(self._drafts)
        self._drafts.clear()


def _free_to_read(flag: Tensor) -> bool:
    """Whether the host can read the flag without waiting for a device.

    If so, a branch on it saves a pass over memory.
    """
    return flag.device.type == "cpu"
