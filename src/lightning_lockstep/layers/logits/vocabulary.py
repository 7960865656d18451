"""Works on a chunk of logits of which each rank has some classes. The ranks exchange a few numbers for each row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.layers.slices.exchange import LayerRanks


class Vocabulary(NamedTuple):
    """`size` classes, which lie on the last axis of a chunk and are divided between the `ranks`."""

    ranks: LayerRanks
    size: int

    def whole(self, chunk: Tensor) -> Tensor:
        return self.ranks.join(chunk, self.size)

    def beside(self, operand: Tensor) -> Tensor:
        """What meets this rank's classes, of an operand that has a value for every class or one for all."""
        shared = self.ranks.share(operand)
        return self.ranks.own_part(shared, -1) if operand.shape[-1:] == (self.size,) else shared

    def own_places(self, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Where these classes are in a chunk, and which of them are another rank's."""
        own = self.ranks.own_range(self.size)
        # A class that does not exist is left to raise on every rank.
        is_elsewhere = ((classes < own.start) | (classes >= own.stop)) & (classes >= 0) & (classes < self.size)
        return (classes - own.start).masked_fill(is_elsewhere, 0), is_elsewhere

    def gather(self, chunk: Tensor, classes: Tensor) -> Tensor:
        places, is_elsewhere = self.own_places(classes.expand(len(chunk), -1))
        return self.ranks.sum(chunk.gather(-1, places).masked_fill(is_elsewhere, 0))

    def sum(self, chunk: Tensor) -> Tensor:
        return self.ranks.sum(_wide(chunk).sum(-1, keepdim=True))

    def mean(self, chunk: Tensor) -> Tensor:
        return self.sum(chunk) / self.size

    def logsumexp(self, chunk: Tensor) -> Tensor:
        chunk = _wide(chunk)
        largest = chunk.detach().amax(-1, keepdim=True).nan_to_num()  # all of a rank's classes may be masked
        total = (chunk - largest).exp().sum(-1, keepdim=True)
        everyones = self.ranks.join(torch.cat([largest, total], -1), 2 * self.ranks.size)
        each_largest, each_total = everyones[:, ::2].detach(), everyones[:, 1::2]
        top = each_largest.amax(-1, keepdim=True)
        return top + (each_total * (each_largest - top).exp()).sum(-1, keepdim=True).log()

    def log_softmax(self, chunk: Tensor) -> Tensor:
        """Of this rank's classes."""
        return _wide(chunk) - self.ranks.share(self.logsumexp(chunk))

    def softmax(self, chunk: Tensor) -> Tensor:
        return self.log_softmax(chunk).exp()

    def argmax(self, chunk: Tensor) -> Tensor:
        return self._place_of(torch.max, chunk)

    def argmin(self, chunk: Tensor) -> Tensor:
        return self._place_of(torch.min, chunk)

    def _place_of(self, extreme: Callable[..., Any], chunk: Tensor) -> Tensor:
        values, places = extreme(chunk.detach(), -1, keepdim=True)
        classes = self.ranks.join(places + self.ranks.own_range(self.size).start, self.ranks.size)
        return classes.gather(-1, extreme(self.ranks.join(values, self.ranks.size), -1, keepdim=True).indices)


def _wide(chunk: Tensor) -> Tensor:
    """Sums over many classes need 32 bits."""
    return chunk.float() if chunk.is_floating_point() and chunk.itemsize < 4 else chunk
