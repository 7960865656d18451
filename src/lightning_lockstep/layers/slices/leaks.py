"""Refuses a loss that takes one rank's slice for a whole tensor."""

from typing import Any

from torch import Tensor

from lightning_lockstep.dims import BY_PLAN
from lightning_lockstep.layout import TensorLayout
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.sharding.tensors.gathering import describe

# Where the ranks' parts become a whole tensor, or may do so out of our sight.
_MAKE_WHOLE = {"_Sum", "_Join", "_InChunks", "_WithEarlyGradients", "_Deferring", "CompiledFunction"}
_MAKE_PARTS = {"_Share", "_TakePart"}
_LEAK = (
    "The loss uses a tensor from between a 'colwise' layer and its 'rowwise' one, of which each rank has only a slice"
    "{source}. A hook or an attribute may have kept it. Take that layer and its partner out of tensor_parallel_plan, "
    "or use the block's output instead."
)


def refuse_leaked_slices(loss: Tensor) -> None:
    """Raise if the loss depends on a slice by a way on which the ranks have not joined their parts."""
    waiting: list[Any] = [loss.grad_fn]
    seen = {None}
    has_leak = False
    while waiting:
        node = waiting.pop()
        name = None if node in seen else node.name().removesuffix("Backward")
        if name is None or name in _MAKE_WHOLE:
            continue
        seen.add(node)
        leaf = getattr(node, "variable", None)
        parameter = None if leaf is None else parameter_of(leaf)
        if parameter is not None and parameter is not leaf and TensorLayout.of(parameter).sliced_by == BY_PLAN:
            raise ValueError(_LEAK.format(source=f": it comes from {describe(parameter)}"))
        has_leak |= name in _MAKE_PARTS
        waiting += [earlier for earlier, _ in node.next_functions]
    if has_leak:  # the layer is frozen
        raise ValueError(_LEAK.format(source=""))
