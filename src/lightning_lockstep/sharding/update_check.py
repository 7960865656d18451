"""The last defence against an optimizer whose writes never reach the shards, as through a raw pointer."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.torch_compat import local_tensor

# It stops the run after this many steps that should have changed the shards, and did not.
_IDLE_STEPS = 3
# It gives up after this many steps of any kind.
_WATCHED_STEPS = 20


class _WatchedShard(NamedTuple):
    parameter: Tensor
    group: dict[str, object]


class UpdateCheck:
    """Stops the run if an optimizer's steps leave all shards of all ranks as they were.

    It stops watching when they first change. That is mostly at once, so a steady step pays nothing.
    """

    def __init__(self) -> None:
        self._watched: list[_WatchedShard] = []
        self._first_checksums: list[bytes] = []
        self._steps_left = _WATCHED_STEPS
        self._idle_steps = 0
        self._last_rate = 0.0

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

    def after_step(self, optimizer: Optimizer, context: ParallelContext) -> None:
        if not self._watched:
            return
        has_moved = self._checksums() != self._first_checksums
        mine = (has_moved, not has_moved and not self._is_warming_up() and self._had_reason_to_move())
        self._watched = []
        everyones = context.control.try_sync("looking for the first update", mine)
        if everyones is None or any(has_moved for has_moved, _ in everyones):
            self._steps_left = 0
            return
        self._steps_left -= 1
        self._idle_steps += any(had_reason for _, had_reason in everyones)
        if self._idle_steps == _IDLE_STEPS:
            self._steps_left = 0
            _report(optimizer, context)

    def _checksums(self) -> list[bytes]:
        return checksums(watched.parameter for watched in self._watched)

    def _is_warming_up(self) -> bool:
        """Whether the learning rate is rising, and still so small that one device too may round the update away."""
        rates = (group.get("lr") for _, group in self._watched)
        rate = max((float(each) for each in rates if isinstance(each, float | int | Tensor)), default=0.0)
        is_rising = rate > self._last_rate
        self._last_rate = rate
        return is_rising and rate < torch.finfo(self._watched[0].parameter.dtype).eps ** 2

    def _had_reason_to_move(self) -> bool:
        """Whether the gradients with a learning rate were finite, and not all zero."""
        with torch_compat.without_subclass_hooks():
            gradients = [
                local_tensor(parameter.grad)
                for parameter, group in self._watched
                if parameter.grad is not None and group.get("lr") != 0
            ]
        return any(each.any() for each in gradients) and all(each.isfinite().all() for each in gradients)


def _report(optimizer: Optimizer, context: ParallelContext) -> None:
    message = (
        f"NOTHING IS TRAINING: {_IDLE_STEPS} steps of {type(optimizer).__name__}, with a learning rate and gradients "
        "that were not zero, have left all sharded weights as they were. It may write through raw pointers, which do "
        "not lead to the shards: use another optimizer, or strategy='ddp'. Or its updates are too small for the "
        "weights' dtype: raise the learning rate, or keep the weights in fp32."
    )
    context.raise_or_warn("no update", message)
