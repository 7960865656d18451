"""How far a backward pass reduces its gradients while they accumulate over several batches.

Note [Accumulating in shards]
Whole gradients take as much memory as the model that was sharded to fit. So a batch that only accumulates still
reduces them within the shard group. The mean over the replicas, which crosses the network, waits for the last batch.
Its reduction takes what the shards have collected along. Parameters that stay whole wait for that batch too. If the
user's code computes with a gradient before then, as in clipping after each batch, that mean is taken at once, and
from then on by every batch.
"""

import enum
from typing import TYPE_CHECKING

import torch
from torch import nn

from lightning_lockstep import torch_compat
from lightning_lockstep.control import NO_SERVICE, Call
from lightning_lockstep.replication.gradients import Averager
from lightning_lockstep.replication.state import average_tensors
from lightning_lockstep.torch_compat import local_tensor

if TYPE_CHECKING:
    from lightning_lockstep.sharding.model import ShardedModel


class Sync(enum.Enum):
    ALL = enum.auto()  # Over all ranks.
    WITHIN_SHARDS = enum.auto()  # See Note [Accumulating in shards].
    NONE = enum.auto()  # See Note [Held-back gradients].


class Unaveraged:
    """The sharded gradients that lack the mean over the replicas, and the service that takes it early."""

    def __init__(self, model: "ShardedModel") -> None:
        self.number = NO_SERVICE  # `Control` gives it one
        self.names: set[str] = set()
        # The user's code has computed with one. All ranks learn of that together.
        self.has_been_used = False
        self._model = model

    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that still have a gradient. `zero_grad` may have dropped some."""
        parameters = self._model.usage.parameters
        with torch_compat.without_subclass_hooks():
            return {name: parameters[name] for name in self.names if parameters[name].grad is not None}

    def before_use(self) -> None:
        """Average the gradients, because this rank is about to compute with one. It may be the only rank that does."""
        if self.names and not torch_compat.in_backward():
            self._model.context.announce(Call("averaging the accumulated gradients", self.number, alone=True))
            self.serve()

    @torch.no_grad()
    def serve(self) -> None:
        """A whole parameter goes on counting as unsynced. To average it once more changes nothing."""
        model = self._model
        context = model.context
        unsynced = model.usage.unsynced()
        dense = {name for name, each in unsynced.items() if each.grad is not None and not each.grad.is_sparse}
        sharded, whole = zip(*context.world.channel.gather_objects((set(self.parameters()), dense)), strict=True)
        self.names.clear()
        self.has_been_used = True
        parameters = model.usage.parameters
        with torch_compat.without_subclass_hooks():
            gradients = [parameters[name].grad for name in sorted(set.intersection(*sharded))]
            shards = [local_tensor(gradient) for gradient in gradients if gradient is not None]
            average_tensors(shards, context.group(model.dims.replicate), context.device)
        wholes = {name: parameters[name] for name in sorted(set.union(*whole))}
        Averager(None).average(wholes, context.group(model.dims.gradients))  # no compressor: this is no backward pass
