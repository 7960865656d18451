"""The last defence against an optimizer whose writes never reach the shards, as through a raw pointer."""

import warnings
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.torch_compat import local_tensor

# It warns after this many steps that should have changed the shards, and did not.
_IDLE_STEPS = 3
# It gives up after this many steps of any kind.
_WATCHED_STEPS = 20


class _WatchedShard(NamedTuple):
    parameter: Tensor
    group: dict[str, object]


class UpdateCheck:
    """Warns if an optimizer's steps leave all shards of this rank as they were.

    It stops watching when they first change. That is mostly at once, so a steady step pays nothing.
    """

    def __init__(self) -> None:
        self._watched: list[_WatchedShard] = []
        self._first_checksums: list[bytes] = []
        self._steps_left = _WATCHED_STEPS
        self._idle_steps = 0

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._steps_left:
            return
        self._watched = [
            _WatchedShard(parameter, group)
            for group in optimizer.param_groups
            for parameter in filter(is_sharded, group["params"])
        ]
        if not self._first_checksums:
            self._first_checksums = self._checksums()

    def after_step(self, optimizer: Optimizer) -> None:
        if not self._watched:
            return
        if self._checksums() == self._first_checksums:
            self._steps_left -= 1
        else:
            self._steps_left = 0
        if self._steps_left and self._had_reason_to_move():
            self._idle_steps += 1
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

    def _checksums(self) -> list[bytes]:
        return checksums(watched.parameter for watched in self._watched)

    def _had_reason_to_move(self) -> bool:
        """Whether the gradients with a learning rate were finite, and not all zero."""
        with torch_compat.without_subclass_hooks():
            gradients = [
                local_tensor(parameter.grad)
                for parameter, group in self._watched
                if parameter.grad is not None and group.get("lr") != 0
            ]
        return any(each.any() for each in gradients) and all(each.isfinite().all() for each in gradients)
