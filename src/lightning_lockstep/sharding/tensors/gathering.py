"""Gathers one sharded tensor outside its unit's forward pass. See Note [Gather on demand].

One rank may ask alone for a tensor that has a parameter's values, so such tensors remember their parameter.
"""

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call
from lightning_lockstep.layout import laid_out_like, own_part
from lightning_lockstep.sharding.tensors.aliases import is_detached
from lightning_lockstep.sharding.tensors.edits import edits
from lightning_lockstep.sharding.tensors.whole import gather_whole

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit

_SERVICE = "_lockstep_service"
SOURCE = "_lockstep_source"
ADVICE = "A sharded parameter was used outside its module's forward pass, which every rank must then do alike."


class ParameterService:
    """Lets a rank ask for a parameter that the others do not need. Its unit keeps it alive."""

    def __init__(self, parameter: Tensor, name: str, unit: "Unit") -> None:
        self.parameter = parameter
        self.name = name
        self.unit = unit
        self.number = -1  # `Control` gives it one
        # The whole copy that FSDP2 gathers into, from the unit's first gather on.
        self.copy: Tensor | None = None
        vars(parameter)[_SERVICE] = weakref.ref(self)

    def serve(self) -> None:
        gather_whole(self.parameter)


class _Origin(NamedTuple):
    """The parameter that a tensor was detached or copied from."""

    service: "weakref.ref[ParameterService]"
    # The count of edits when it was copied. None if it has the parameter's own memory.
    copied_at: int | None


def service_of(tensor: Tensor) -> ParameterService | None:
    """The service of a unit's sharded parameter. A copy of one has its attributes, but no service."""
    service: ParameterService | None = vars(tensor)[_SERVICE]() if _SERVICE in vars(tensor) else None
    return service if service is not None and service.parameter is tensor else None


def source_of(tensor: Tensor) -> ParameterService | None:
    """The service of the parameter whose values the tensor has: itself, or one it was detached or just copied from."""
    origin: _Origin | None = vars(tensor).get(SOURCE)
    if origin is None:
        service = service_of(tensor)
    elif origin.copied_at in (None, edits.count):
        service = origin.service()
    else:
        return None
    return None if service is None or is_detached(tensor) else service


def inherit_source(tensor: Tensor, original: Tensor, is_copy: bool = False) -> None:
    """Note that `tensor` has the values of the same parameter as `original`. A copy has them until the next edit."""
    service = source_of(original)
    if service is None:
        return
    copied_at = None
    if is_copy:
        copied_at = edits.count
    elif SOURCE in vars(original):
        copied_at = vars(original)[SOURCE].copied_at
    vars(tensor)[SOURCE] = _Origin(weakref.ref(service), copied_at)


def whole_on_cpu(tensor: DTensor) -> Tensor:
    """Gather a tensor to the CPU. A parameter stays one. For a model's own parameters, one rank may call it alone."""
    with torch.inference_mode(False), torch.no_grad():
        whole = on_demand(tensor).to("cpu", copy=True)  # without the padding
        return torch.nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else whole


@torch_compat.outside_transforms()  # see Note [Transforms]
def on_demand(tensor: DTensor) -> Tensor:
    """Announce a gather of `tensor`, and make it. The result is differentiable if the tensor is."""
    service = source_of(tensor)
    context = ParallelContext.current()
    what = service.name if service else f"a sharded tensor of shape {tuple(tensor.shape)}"
    call = f"gathering {what}"
    if torch.is_grad_enabled() and tensor.requires_grad:
        if service is not None:
            service.unit.model.has_outside_gradients = True
        context.control.announce(call, ADVICE)
        whole: Tensor = _Gather.apply(tensor, call)
        return whole
    if service is not None and not torch_compat.in_backward():
        context.control.announce(Call(call, service.number, alone=True))
    elif not all(placement.is_replicate() for placement in tensor.placements):
        context.control.announce(call, ADVICE)
    return gather_whole(tensor)


class _Gather(torch.autograd.Function):
    """A gather whose backward pass averages the whole gradient over the ranks, and keeps this rank's part."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, call: str) -> Tensor:
        ctx.tensor = tensor
        ctx.call = call
        return gather_whole(tensor).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        mean = gradient.clone(memory_format=torch.contiguous_format)
        context = ParallelContext.current()
        context.control.announce(f"the backward pass of {ctx.call}", ADVICE)
        context.group(context.dims.loss, mean.device).all_reduce(mean, "mean")
        service = service_of(ctx.tensor)
        if service is not None:
            service.unit.model.reductions.wait_on_device()  # the result is added to the same gradient
            service.unit.model.usage.keep_zeros(service.name)
        return laid_out_like(ctx.tensor, own_part(ctx.tensor, mean).to(ctx.tensor.device, copy=True)), None
