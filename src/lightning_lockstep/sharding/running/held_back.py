"""The whole gradients that a unit holds until it reduces them, and what `.grad` shows meanwhile.

Note [Held-back gradients]
Under no-sync the whole gradients stay on the gathered copies, out of sight, so `zero_grad` would not drop them. We put
zeros on the shards in their stead, and drop the hidden gradient when those are cleared, by whatever means.
"""

import functools

import torch
from torch import Tensor

from lightning_lockstep.layout import laid_out_like
from lightning_lockstep.sharding.running.weights import Weights
from lightning_lockstep.sharding.tensors.gradients import when_cleared
from lightning_lockstep.torch_compat import local_tensor


def set_gradient(copy: Tensor, gradient: Tensor | None) -> None:
    """Assign a whole gradient, which may be of another dtype than the gathered weight."""
    if gradient is not None and copy.grad_dtype not in (None, gradient.dtype):
        copy.grad_dtype = None
    copy.grad = gradient


class HeldBack:
    """The gradients that one unit holds back. See Note [Held-back gradients].

    `dtypes` are those in which the parameters' gradients add up, where that is not their own.
    """

    def __init__(self, weights: Weights, dtypes: list[torch.dtype | None]) -> None:
        self._weights = weights
        self._dtypes = dtypes
        # The zeros put on each shard, by the parameter's index. None where it had a gradient already.
        self._zeros: dict[int, Tensor | None] = {}

    def hold(self) -> None:
        """Keep the gradients that the copies have now."""
        for index, copy in enumerate(self._weights.copies):
            if copy.grad is None:
                continue
            dtype = self._dtypes[index]
            if dtype is not None:  # or torch before 2.16 would move it out of our reach
                set_gradient(copy, copy.grad.to(dtype))
            shard = self._weights.shards[index]
            if shard.grad is None:
                zeros = laid_out_like(shard, torch.zeros_like(local_tensor(shard)))
                shard.grad = zeros
                self._zeros[index] = zeros
            self._zeros.setdefault(index, None)
            when_cleared(shard.grad, functools.partial(set_gradient, copy, None))

    def release(self, zeros_may_have_been_added_to: bool) -> None:
        """Take the zeros away, because the gradients are about to be reduced."""
        placed, self._zeros = self._zeros, {}
        for index, zeros in placed.items():
            shard = self._weights.shards[index]
            if shard.grad is not None:
                when_cleared(shard.grad, None)
                if shard.grad is zeros and not zeros_may_have_been_added_to:
                    shard.grad = None

    def drop_others(self) -> None:
        """Drop the whole gradients that nothing stands in for, which no `zero_grad` could have reached."""
        for index, copy in enumerate(self._weights.copies):
            if index not in self._zeros:
                copy.grad = None
