"""The last defence against an optimizer whose writes never reach the shards, as through a raw pointer."""

import warnings

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.torch_compat import local_tensor

_IDLE_STEPS, _WATCHED_STEPS = 3, 20


class StallCheck:
    """Watches this rank's shards until they first change. That is mostly at once, and so in no steady step."""

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, dict[str, object]]] = []
        self._checksum: list[bytes] | None = None
        self._steps_left, self._idle_steps = _WATCHED_STEPS, 0

    def before_step(self, optimizer: Optimizer) -> None:
        if self._steps_left:
            self._watched = [(p, g) for g in optimizer.param_groups for p in g["params"] if isinstance(p, DTensor)]
            self._checksum = self._checksum or self._sums()

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._watched:
            return
        self._steps_left = self._steps_left - 1 if self._sums() == self._checksum else 0
        self._idle_steps += bool(self._steps_left) and self._had_reason_to_move()
        self._watched = []
        if self._idle_steps == _IDLE_STEPS:
            self._steps_left = 0
            warnings.warn(
                f"NOTHING IS TRAINING: {_IDLE_STEPS} steps of {type(optimizer).__name__}, with a learning rate and "
                "gradients that were not zero, have left all sharded weights of this rank as they were. It may write "
                "through raw pointers, which do not lead to the shards: use another optimizer, or strategy='ddp'. Or "
                "its updates are too small for the weights' dtype.",
                stacklevel=2,
            )

    def _sums(self) -> list[bytes]:
        return checksums(parameter for parameter, _ in self._watched)

    def _had_reason_to_move(self) -> bool:
        with torch_compat.without_subclass_hooks():
            gradients = [
                local_tensor(p.grad) for p, group in self._watched if p.grad is not None and group.get("lr") != 0
            ]
        return any(gradient.any() for gradient in gradients) and all(g.isfinite().all() for g in gradients)
