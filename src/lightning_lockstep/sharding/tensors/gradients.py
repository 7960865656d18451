"""What the gradients of sharded parameters need when the user's code reads, assigns, clears or unscales them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.checksums import checksums
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.sharding.tensors.gathering import service_of
from lightning_lockstep.sharding.tensors.origins import origin_of
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import map_type

# On a tensor that was read from `.grad`.
IS_GRADIENT = "_lockstep_is_gradient"
_WHEN_CLEARED = "_lockstep_when_cleared"


def when_cleared(gradient: Tensor, callback: Callable[[], None] | None) -> None:
    """Call back when this gradient of a sharded parameter is zeroed or taken off it."""
    vars(gradient)[_WHEN_CLEARED] = callback


def note_cleared(gradients: Iterable[Tensor | None]) -> None:
    """Run the callbacks that `when_cleared` has put on these gradients."""
    for gradient in gradients:
        callback = getattr(gradient, _WHEN_CLEARED, None)
        if callback is not None:
            callback()


def complete_gradients(tensors: Iterable[Tensor]) -> None:
    """Call it before an operation on sharded tensors. See Note [Accumulating in shards]."""
    for origin in filter(None, map(origin_of, tensors)):
        service = origin.service() if origin.is_gradient and origin.service is not None else None
        if service is not None:
            service.unit.model.unaveraged.before_use()


def with_gathered_inputs(arguments: dict[str, Any]) -> dict[str, Any]:
    """Add the parameters' gathered copies to autograd's `inputs=`, because those are what is in the graph."""
    if arguments.get("inputs") is None:
        return arguments
    inputs = [arguments["inputs"]] if isinstance(arguments["inputs"], Tensor) else list(arguments["inputs"])
    copies = [copy for copy in map(_graph_input_for, inputs) if not isinstance(copy, DTensor) and copy.requires_grad]
    return arguments | {"inputs": [*inputs, *copies]}


def own_gradients(outputs: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, with whole gradients of this rank's batch for sharded parameters."""
    services = {place: service_of(each) for place, each in enumerate(inputs) if isinstance(each, DTensor)}
    for model in (service.unit.model for service in services.values() if service is not None):
        model.has_local_gradients = True
    gradients = list(torch.autograd.grad(outputs, map_type(inputs, DTensor, _graph_input_for), *args, **kwargs))
    for place, service in services.items():
        if service is not None and gradients[place] is not None:
            gradients[place] = service.unit.weights.whole_gradient(service, gradients[place])
    return tuple(gradients)


def _graph_input_for(tensor: Tensor) -> Tensor:
    """The tensor that stands for this one in autograd's graph: a sharded parameter's gathered copy, or itself."""
    service = service_of(tensor)
    if service is None or service.copy is None or service.unit.resident is not None:
        return tensor
    return service.copy


def averaged(gradient: Tensor) -> Tensor:
    """Average a whole gradient that the user hands us over the ranks, if theirs differ.

    It may be this rank's own, and then only its own rows would count.
    """
    context = ParallelContext.current()
    if isinstance(gradient, DTensor) or not gradient.ndim or not context.safeguards.average_assigned:
        return gradient
    everyones = context.control.try_sync("comparing an assigned gradient", checksums([gradient])[0])
    if everyones is None or len(set(everyones)) == 1:
        return gradient
    mean = gradient.detach().clone(memory_format=torch.contiguous_format)
    context.group(context.dims.gradients, mean.device).all_reduce(mean, "mean")
    return mean


def unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Do the loss scaler's one operation on the shards. An overflow in any must skip the step on every rank."""
    context = ParallelContext.current()
    context.announce("unscaling gradients")  # first, because a rank may still be reading them
    shards = [shard for shard in map(local_tensor, gradients) if shard.numel()]
    if found_inf.is_cpu and any(isinstance(g, DTensor) and g.device_mesh.device_type != "cpu" for g in gradients):
        torch.accelerator.synchronize()  # for offloaded shards, the scaler copies its factor without waiting
    if shards:
        torch_compat.UNSCALE_GRADIENTS(shards, found_inf, inverse_scale)
    context.group(context.dims.model, found_inf.device).all_reduce(found_inf, "max")
