"""The interface between a strategy and a compression algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from lightning_lockstep.comm import Group


class Compressor(ABC):
    """Averages gradients over a group of ranks, by sending less than they hold. Only `all_reduce` is required.

    Each module that is set up gets a deep copy of its own. Across hosts the two collectives run in a background thread
    and on a GPU on a side stream, one call at a time and in the same order on every rank.
    """

    @abstractmethod
    def all_reduce(self, gradients: Mapping[str, Tensor], group: Group) -> None:
        """Replace each gradient, in place, by its mean over `group`, with the same bits on every rank.

        `gradients` are some of the module's, of one dtype, by parameter name. Which ones come together may change from
        step to step. Under HYBRID_SHARD they are this rank's rows, and may be empty. Parameters that FSDP keeps whole
        come whole, with all ranks as `group`.
        """

    def reduce_scatter(self, output: Tensor, input: Tensor, group: Group) -> None:
        """Write this rank's part of the mean of the flat `input`, which may be overwritten, to `output`.

        FULL_SHARD and SHARD_GRAD_OP need it. Without it, HYBRID_SHARD compresses between replicas only.
        """
        raise NotImplementedError

    @property
    def scatters(self) -> bool:
        return type(self).reduce_scatter is not Compressor.reduce_scatter

    def begin_backward(self, loss_scale: Tensor | None) -> None:  # noqa: B027
        """A backward pass will reduce gradients, multiplied by `loss_scale` if a loss scaler is in use."""

    def end_backward(self, unused: Collection[str]) -> None:  # noqa: B027
        """All its gradients are reduced. No rank had one for the names in `unused`: their results are dropped."""

    @cached_property
    def residuals(self) -> dict[str, Tensor]:
        """The live error feedback by parameter name, shaped like this rank's gradients. Checkpoints read and fill it.

        Summed over the replicas, it is the unscaled gradient that has not been applied yet.
        """
        return {}

    def state_dict(self) -> dict[str, Any]:
        """This rank's other state: small tensors and plain values."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Restore this rank's state. If the ranks are laid out differently now, every rank gets rank 0's."""
