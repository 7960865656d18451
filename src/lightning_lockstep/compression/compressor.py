"""The interface between a strategy and a compression algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lockstep.comm import Group


class Scattered(NamedTuple):
    """One gradient of a flat reduce-scatter. Each rank gets `padded` values of it, of which `shape` are this one's."""

    name: str
    shape: torch.Size
    padded: int
    whole_shape: torch.Size


class Topology(NamedTuple):
    """Where the ranks are, for a compressor that treats the links inside a node apart from the network."""

    # Gives this rank's node if a group spans several nodes of several ranks each, and otherwise None.
    node_of: Callable[[Group], Group | None]
    # The ranks that divide the parameters between them. None under DDP.
    shards: Group | None
    has_replicas: bool


class CompressedSize(NamedTuple):
    """What some values of a gradient cost: their bytes in a message, and the bytes of residual for each value."""

    nbytes: int
    residual_itemsize: int = 0


class Compressor(ABC):
    """Averages gradients over a group of ranks, by sending less than they hold. Only `all_reduce` is required.

    Each module that is set up gets a deep copy of its own. Across hosts the two collectives run in a background thread
    and on a GPU on a side stream, one call at a time and in the same order on every rank.
    """

    # Whether to call `set_topology`. It costs a process group for each node.
    needs_topology = False
    # Whether a reduce-scatter may run while an all-reduce does, which is safe for a compressor without state.
    allows_concurrent_calls = False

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
        """Whether it compresses reduce-scatters."""
        return type(self).reduce_scatter is not Compressor.reduce_scatter

    def begin_backward(self, loss_scale: Tensor | None) -> None:  # noqa: B027
        """Prepare for a backward pass. With a loss scaler, its gradients are multiplied by `loss_scale`."""

    def end_backward(self, unused: Collection[str]) -> None:  # noqa: B027
        """Finish a backward pass. No rank had a gradient for the names in `unused`: their results are dropped."""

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

    # The methods below serve the built-in compressors. Their defaults suit any other.

    def set_topology(self, topology: Topology) -> None:  # noqa: B027
        """Learn where the ranks are, before the first reduction. It is called only if `needs_topology`."""

    def reduce_scatter_named(self, output: Tensor, input: Tensor, gradients: Sequence[Scattered], group: Group) -> None:
        """Like `reduce_scatter`, for a compressor that must know which `gradients` make up each rank's part."""
        call_in_place(self.reduce_scatter, output, input, group)

    def residual_rows(self, rows: int) -> range | None:
        """The rows of a sharded parameter that this rank has the residual of. None means those of its shard."""
        return None

    def all_reduce_size(self, shape: Sequence[int], numel: int, dtype: torch.dtype) -> CompressedSize:
        """Tell the planner what it costs to all-reduce `numel` values of a parameter of `shape`."""
        return CompressedSize(numel * dtype.itemsize)

    def reduce_scatter_size(
        self, shape: Sequence[int], numel: int, dtype: torch.dtype, has_replicas: bool
    ) -> CompressedSize:
        """Tell the planner what it costs to send one rank its `numel` values of a parameter of `shape`."""
        return CompressedSize(numel * dtype.itemsize)


def call_in_place(method: Callable[..., object], *arguments: object) -> None:
    """Call a compressor's collective, and refuse a returned mean: each rank would train on its own gradient."""
    if method(*arguments) is not None:
        raise TypeError(f"{method.__qualname__} must write its result in place, as `copy_` does, and return None.")
