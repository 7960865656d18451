"""Gathers one sharded tensor outside its unit's forward pass. See Note [Gather on demand].

One rank may do so alone: see Note [Origins].
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.comm import LockstepError
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Call
from lightning_lockstep.layout import laid_out_like, own_part
from lightning_lockstep.sharding.tensors.lending import lender
from lightning_lockstep.sharding.tensors.origins import (
    Operand,
    Origin,
    Recipe,
    note_parameter,
    origin_of,
    stamp_of,
    valid_recipe,
)
from lightning_lockstep.sharding.tensors.whole import gather_whole
from lightning_lockstep.torch_compat import local_tensor
from lightning_lockstep.trees import map_type

if TYPE_CHECKING:
    from lightning_lockstep.sharding.running.unit import Unit

_SERVICE = "_lockstep_service"
# What a rank asks a `ParameterService` for.
_GATHER = "gather"
_REDUCE = "reduce"
ADVICE = "A sharded parameter was used outside its module's forward pass, which every rank must then do alike."
_SAVING_ADVICE = (
    "This rank was saving or sending a sharded tensor, for which the others must send their rows. Have them wait in "
    "the strategy's barrier() or broadcast()."
)
_OTHER_THREAD = (
    "A thread of your own reads or saves a sharded tensor, but only the training thread can ask the other ranks for "
    "their rows. A copy such as tensor.cpu().clone() is still sharded. Hand the thread tensor.full_tensor().cpu()."
)


class ParameterService:
    """Lets a rank ask for a parameter that the others do not need. Its unit keeps it alive."""

    def __init__(self, parameter: Tensor, name: str, unit: "Unit") -> None:
        self.parameter = parameter
        self.name = name
        self.unit = unit
        self.number = -1  # `Control` gives it one
        # The whole copy that FSDP2 gathers into, from the unit's first gather on.
        self.copy: Tensor | None = None
        # The whole parameter that stands in for it inside `summon_full_params`.
        self.summoned: Tensor | None = None
        vars(parameter)[_SERVICE] = weakref.ref(self)
        note_parameter(self)

    def serve(self, task: str = _GATHER) -> None:
        if task == _REDUCE:
            self._take_gradient()
        elif self._has_one_stamp():
            self._gather()

    def ask(self) -> Tensor:
        """Gather the parameter, wherever the other ranks are."""
        call = Call(f"gathering {self.name}", self.number, alone=True)
        is_together = ParallelContext.current().control.announce(call, stamp=stamp_of([self.parameter]))
        if not (is_together or self._has_one_stamp()):
            raise RuntimeError(
                f"This rank reads or saves {self.name}, but the ranks' rows of it do not belong together: only some "
                "have edited it, stepped it or converted it, as by half(). Make such a change on every rank, and call "
                "a barrier on all ranks between a read on one rank and the next change."
            )
        return self._gather()

    def _has_one_stamp(self) -> bool:
        """Whether the ranks' rows belong together. Every rank calls it. See Note [Stamps]."""
        channel = ParallelContext.current().world.channel
        return len(set(channel.gather_objects(stamp_of([self.parameter])))) == 1

    def _gather(self) -> Tensor:
        self.unit.references.update_shard(self)
        return gather_whole(self.parameter)

    @torch.no_grad()
    def _take_gradient(self) -> None:
        """Send zeros for a use outside the unit that this rank has not made, and add the others' gradients."""
        model = self.unit.model
        if not (torch_compat.in_backward() or model.backward.is_unfinished):  # `zero_grad` may be yet to come
            raise model.context.world.health.error(
                f"Other ranks take the gradient of {self.name}, and rank {model.dims.model.rank} makes no backward "
                f"pass. {ADVICE}"
            )
        model.has_outside_gradients = True
        model.reductions.wait()
        parameter = self.parameter
        with torch_compat.without_subclass_hooks():
            mean = _reduce(parameter, torch.zeros(parameter.shape, dtype=parameter.dtype, device=model.context.device))
            if parameter.grad is None:
                parameter.grad = mean
            else:
                local_tensor(parameter.grad).add_(local_tensor(mean))
        torch_compat.run_accumulation_hooks([parameter])


def service_of(tensor: Tensor) -> ParameterService | None:
    """The service of a unit's sharded parameter. A copy of one has its attributes, but no service."""
    service: ParameterService | None = vars(tensor)[_SERVICE]() if _SERVICE in vars(tensor) else None
    return service if service is not None and service.parameter is tensor else None


def source_of(tensor: Tensor) -> ParameterService | None:
    """The service of the parameter whose memory the tensor has: itself, or one that it was detached from."""
    origin = origin_of(tensor)
    if origin is None or origin.service is None or origin.is_gradient:
        return None
    service = origin.service()
    return service if service is not None and not service.unit.model.has_ended else None


def whole_on_cpu(tensor: DTensor) -> Tensor:
    """Gather a tensor to the CPU. A parameter stays one."""
    with torch.inference_mode(False), torch.no_grad():
        try:
            whole = on_demand(tensor).to("cpu", copy=True)  # without the padding
        except LockstepError as error:
            raise LockstepError(f"{error}\n{_SAVING_ADVICE}") from error
        return torch.nn.Parameter(whole, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else whole


def announce_reading(call: str, tensors: Sequence[Tensor]) -> bool:
    """Announce a collective that reads the tensors. It returns False if this rank must gather them alone instead."""
    _refuse_other_threads()
    control = ParallelContext.current().control
    if torch_compat.in_backward() or any(origin_of(tensor) is None for tensor in tensors):
        control.announce(call, ADVICE)
        return True
    return control.announce_if_together(call, stamp_of(tensors))


def _refuse_other_threads() -> None:
    """Their messages would mix with the training thread's. That one waits while autograd's threads run."""
    if not (ParallelContext.current().control.is_training_thread or torch_compat.in_backward()):
        raise RuntimeError(_OTHER_THREAD)


def describe(tensor: Tensor) -> str:
    """Name a sharded tensor for a call."""
    service = source_of(tensor)
    return service.name if service else f"a sharded tensor of shape {tuple(tensor.shape)}"


def _whole_in_use(service: ParameterService | None) -> Tensor | None:
    """The whole tensor that the parameter's layers hold now, if it has the parameter's very values."""
    if service is None:
        return None
    return service.unit.references.exact_copy(service) if service.summoned is None else service.summoned


def is_at_hand(tensor: DTensor) -> bool:
    """Whether this rank has the whole of it in use, where it may be edited unseen. Then `on_demand` sends nothing."""
    return _whole_in_use(source_of(tensor)) is not None


@torch_compat.outside_transforms()  # see Note [Transforms]
def on_demand(tensor: DTensor) -> Tensor:
    """Announce a gather of `tensor`, and make it. The result is differentiable if the tensor is."""
    _refuse_other_threads()
    service = source_of(tensor)
    is_differentiable = torch.is_grad_enabled() and tensor.requires_grad
    copy = _whole_in_use(service)
    if copy is not None and service is not None and (service.parameter is tensor or not is_differentiable):
        return copy.clone() if is_differentiable else copy.detach().clone()
    call = f"gathering {describe(tensor)}"
    if is_differentiable:
        if service is not None:
            service.unit.model.has_outside_gradients = True
        whole: Tensor = _Gather.apply(tensor, call, announce_reading(call, [tensor]))
        return whole
    if service is not None and not torch_compat.in_backward():
        return _gather_alone(tensor)
    if all(placement.is_replicate() for placement in tensor.placements) or announce_reading(call, [tensor]):
        return gather_whole(tensor)
    return _gather_alone(tensor)


def _gather_alone(tensor: DTensor) -> Tensor:
    """Gather a tensor that has an origin, wherever the other ranks are."""
    origin = origin_of(tensor)
    assert origin is not None
    recipe = valid_recipe(origin)
    return _ask_for(origin) if recipe is None else _follow(recipe).to(tensor.device_mesh.device_type)


def _ask_for(origin: Origin) -> Tensor:
    """Have the other ranks send their rows of a tensor."""
    tensor = origin.tensor()
    service = None if tensor is None else service_of(tensor)
    return lender.borrow(origin) if service is None else service.ask()


@torch.no_grad()
def _follow(recipe: Recipe) -> Tensor:
    """Make a recipe's tensor from whole operands."""

    def whole(operand: Operand) -> Tensor:
        if operand.recipe is not None:
            return _follow(operand.recipe)
        origin = operand.origin()
        assert origin is not None
        return _ask_for(origin).to(operand.device)

    args, kwargs = map_type(recipe.arguments, Operand, whole)
    result: Tensor = recipe.function(*args, **kwargs)
    return result


class _Gather(torch.autograd.Function):
    """A gather whose backward pass averages the whole gradient over the ranks, and keeps this rank's part."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor, call: str, is_together: bool) -> Tensor:
        ctx.tensor = tensor
        ctx.call = call
        return (gather_whole(tensor) if is_together else _gather_alone(tensor)).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        service = service_of(ctx.tensor)
        call = Call(f"the backward pass of {ctx.call}")
        if service is not None and not service.unit.model.has_local_gradients:  # or it may never go to `.grad`
            call = Call(call.name, service.number, arguments=(_REDUCE,))
        ParallelContext.current().control.announce(call, ADVICE)
        return _reduce(ctx.tensor, gradient.clone(memory_format=torch.contiguous_format)), None, None


def _reduce(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Average a whole gradient of `tensor` over the ranks, in place, and return this rank's part."""
    context = ParallelContext.current()
    context.group(context.dims.gradients, gradient.device).all_reduce(gradient, "mean")
    service = service_of(tensor)
    if service is not None:
        service.unit.model.reductions.wait_on_device()  # the result is added to the same gradient
        service.unit.model.usage.keep_zeros(service.name)
    return laid_out_like(tensor, own_part(tensor, gradient).to(tensor.device, copy=True))
