"""Gathers one sharded tensor outside its unit's forward pass. See Note [Gather on demand].

One rank may ask alone for a tensor that has a parameter's values, so such tensors remember their parameter.
"""

import weakref
from typing import Any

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

_SERVICE = "_lockstep_service"
SOURCE = "_lockstep_source"
ADVICE = "A sharded parameter was used outside its module's forward pass, which every rank must then do alike."


class ParameterService:
    """Lets a rank ask for a parameter that the others do not need. Its unit keeps it alive."""

    def __init__(self, parameter: DTensor, name: str, unit: Any) -> None:
        self.parameter, self.name, self.unit, self.number = parameter, name, unit, -1
        self.copy: Tensor | None = None
        vars(parameter)[_SERVICE] = weakref.ref(self)

    def serve(self) -> None:
        gather_whole(self.parameter)


def service_of(tensor: Tensor) -> ParameterService | None:
    """A copy of a parameter has its attributes, but no unit."""
    service: ParameterService | None = vars(tensor)[_SERVICE]() if _SERVICE in vars(tensor) else None
    return service if service is not None and service.parameter is tensor else None


def source_of(tensor: Tensor) -> ParameterService | None:
    """The parameter whose values the tensor has: itself, or one that it was detached or just copied from."""
    service, copied_at = vars(tensor).get(SOURCE) or (lambda: service_of(tensor), None)
    found: ParameterService | None = service()
    is_current = found is not None and copied_at in (None, edits.count)
    return found if is_current and not is_detached(tensor) else None


def inherit_source(tensor: Tensor, origin: Tensor, is_copy: bool = False) -> None:
    if (service := source_of(origin)) is not None:
        copied_at = edits.count if is_copy else vars(origin).get(SOURCE, (None, None))[1]
        vars(tensor)[SOURCE] = (weakref.ref(service), copied_at)


def whole_on_cpu(tensor: DTensor) -> Tensor:
    """A parameter stays one. For a model's own parameters, one rank may call this alone."""
    with torch.inference_mode(False), torch.no_grad():
        whole = on_demand(tensor).to("cpu", copy=True)  # without the padding
        return torch.nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else whole


def on_demand(tensor: DTensor) -> Tensor:
    service = source_of(tensor)
    context = ParallelContext.current()
    call = f"gathering {service.name if service else f'a sharded tensor of shape {tuple(tensor.shape)}'}"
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
    @staticmethod
    def forward(ctx: Any, tensor: DTensor, call: str) -> Tensor:
        ctx.tensor, ctx.call = tensor, call
        return gather_whole(tensor).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        mean = gradient.clone(memory_format=torch.contiguous_format)
        context = ParallelContext.current()
        context.control.announce(f"the backward pass of {ctx.call}", ADVICE)
        context.group(context.dims.loss, mean.device).all_reduce(mean, "mean")
        if (service := service_of(ctx.tensor)) is not None:
            service.unit.reduction.wait()  # the result is added to the same gradient
            service.unit.model.usage.keep_zeros(service.name)
        return laid_out_like(ctx.tensor, own_part(ctx.tensor, mean).to(ctx.tensor.device, copy=True)), None
