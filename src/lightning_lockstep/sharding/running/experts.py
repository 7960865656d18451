"""Lets a unit of experts train on its shards.

Note [Resident experts]
A row shard of an experts module's weight is a set of whole experts. So with `expert_parallel` the module is a unit of
its own, sharded like any other, and a pass that trains does not gather it: the tokens go to the shards instead. FSDP2
is not shown such a call. A shard's gradient comes from the tokens of the whole shard group, and lacks only the mean
over the replicas. A pass without gradients gathers the unit as usual, so that one rank may make it alone.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.control import Call
from lightning_lockstep.experts.dispatch import run_on_owners
from lightning_lockstep.layout import is_sharded, laid_out_like, own_part
from lightning_lockstep.sharding.plain import add_method
from lightning_lockstep.sharding.running.calls import Purpose
from lightning_lockstep.sharding.running.uneven import Wanted
from lightning_lockstep.sharding.running.unit import Unit, unit_of
from lightning_lockstep.sharding.tensors.sharded import mark_sharded
from lightning_lockstep.torch_compat import local_tensor

_ADVICE = (
    "With expert_parallel, each rank computes for the others' tokens, so all ranks must run the same experts with "
    "gradients, equally often, and each loss must depend on the same calls. To skip a batch, run the model first and "
    "then return None. Run a pass that is not for training under torch.no_grad()."
)


def wrap_experts(module: nn.Module) -> None:
    """Wrap the `forward` of an experts module. It changes nothing until `make_resident`."""
    add_method(module, "forward", _forward, module.forward)


def make_resident(module: nn.Module) -> None:
    """Keep an experts module from being gathered in training. It is a unit by now."""
    unit = unit_of(module)
    assert unit is not None
    unit.resident = ResidentExperts(unit)


def is_resident(module: nn.Module) -> bool:
    unit = unit_of(module)
    return unit is not None and unit.resident is not None


@torch_compat.never_compiled
def _forward(module: nn.Module, stock: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    unit = unit_of(module)
    if unit is None or unit.resident is None or not unit.resident.takes_call():
        return stock(*args, **kwargs)
    if kwargs:  # the families have different names for them
        args = inspect.signature(stock).bind(*args, **kwargs).args
    return unit.resident.run(stock, *args)


class ResidentExperts:
    """The calls of one unit that are made on its shards. See Note [Resident experts]."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._calls = 0  # since a backward pass last came through

    def takes_call(self) -> bool:
        """Whether a call that begins now sends its tokens away. All ranks make such a call."""
        unit = self._unit
        if unit.is_summoned or unit.is_running or torch_compat.is_transforming() or torch_compat.is_recording_program():
            return False
        purpose = Purpose.now()
        if purpose is Purpose.REENTRANT:
            running = unit.model.calls.running
            return bool(running) and running[0].purpose is Purpose.TRAINING
        return purpose is not Purpose.INFERENCE

    def run(self, forward: Callable[..., Tensor], tokens: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        unit = self._unit
        model = unit.model
        model.start()
        unit.weights.check_in_place()
        names = [places[0][1] for places in unit.weights.places]
        own_rows = dict(zip(names, _OwnRows.apply(self, *unit.weights.shards), strict=True))
        _shard_results_of_hooks(unit.weights.shards)
        group = model.context.group(unit.shard_group)
        if not torch_compat.in_backward():
            self._calls += 1
        announce = functools.partial(self._announce, call=self._calls)
        return run_on_owners(unit.modules[0], forward, own_rows, group, announce, tokens, picks, weights)

    def _announce(self, action: str, call: int = 0) -> None:
        """Announce a collective, by a name that tells it from those of other models and of the unit's other calls.

        Those are counted anew after each backward pass.

        The first of a forward pass is checked, even in a steady step. A rank that has left for a lone pass could not
        catch up with it: see Note [Catching up]. The host is about to wait for the other ranks' counts anyway.
        """
        model = self._unit.model
        name = f"{action} {self._unit.label}"
        if model.number:  # it is not the only model
            name += f" of model {model.number}"
        is_first = False
        if torch_compat.in_backward():
            self._calls = 0
            if call > 1:
                name += f" for call {call}"
        else:
            is_first = model.calls.note_exchange()
        model.context.announce(Call(name, is_in_pass=not is_first), _ADVICE)

    def for_computing(self, shard: Tensor) -> Tensor:
        """A shard's values, where and in the dtype in which a gather would have delivered them."""
        unit = self._unit
        return local_tensor(shard).detach().to(unit.model.context.device, unit.fsdp.policy.param_dtype)

    def average(self, wanted: Wanted, sums: Sequence[Tensor]) -> list[Tensor]:
        """Make the gradients of the `wanted` shards from their `sums` over the shard group's tokens."""
        unit = self._unit
        model = unit.model
        shards = list(compress(unit.weights.shards, wanted))
        names = list(compress(unit.reduction.names, wanted))
        model.backward.take_part()
        model.backward.note_used(names)
        model.usage.unspent.update(names)  # under no-sync too, as nothing is held back
        unit.held_back.release(model.has_outside_gradients)  # a checkpoint may have brought such gradients

        dtype = unit.fsdp.policy.reduce_dtype or shards[0].dtype
        means = [each.to(dtype).contiguous().div_(unit.shard_group.size()) for each in sums]
        if model.dims.replicate.size > 1:
            means = self._over_replicas(wanted, means)
        return [
            mark_sharded(laid_out_like(shard, mean.to(shard.device, shard.grad_dtype)))
            for shard, mean in zip(shards, means, strict=True)
        ]

    def _over_replicas(self, wanted: Wanted, gradients: list[Tensor]) -> list[Tensor]:
        """Take the mean as after a reduce-scatter. A later batch may do so: see Note [Accumulating in shards]."""
        unit = self._unit
        model = unit.model
        self._announce(f"averaging the {len(gradients)} gradients of")
        flat = torch.cat([gradient.view(-1) for gradient in gradients])
        model.reductions.wait_on_device()  # they use the same compressor
        unit.reduction.expect(wanted, may_be_in_background=False)
        unit.reduction.after_scatter(flat)
        parts = flat.split([gradient.numel() for gradient in gradients])
        return [part.view_as(gradient) for part, gradient in zip(parts, gradients, strict=True)]


def _shard_results_of_hooks(shards: Sequence[Tensor]) -> None:
    """A hook on a parameter may return a whole gradient, as one that applies a mask does."""
    with torch_compat.without_subclass_hooks():
        for index in torch_compat.with_gradient_hooks(shards) if torch.is_grad_enabled() else ():
            if shards[index].requires_grad:
                node = torch.autograd.graph.get_gradient_edge(shards[index]).node
                node.register_prehook(functools.partial(_as_shard, shards[index]))


def _as_shard(shard: Tensor, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    (gradient,) = gradients
    if gradient is None or is_sharded(gradient):
        return gradients
    return (mark_sharded(laid_out_like(shard, own_part(shard, gradient).to(shard.device, copy=True))),)


class _OwnRows(torch.autograd.Function):
    """From sharded parameters to this rank's experts. Autograd adds the gradients to the shards' own."""

    @staticmethod
    def forward(ctx: Any, resident: ResidentExperts, *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.resident = resident
        rows = tuple(map(resident.for_computing, shards))
        ctx.mark_non_differentiable(
            *(each for each, trains in zip(rows, ctx.needs_input_grad[1:], strict=True) if not trains)
        )
        ctx.set_materialize_grads(False)
        return rows

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = tuple(gradient is not None for gradient in gradients)
        with torch_compat.without_subclass_hooks():
            means = iter(ctx.resident.average(wanted, [gradient for gradient in gradients if gradient is not None]))
        return None, *(next(means) if is_wanted else None for is_wanted in wanted)
