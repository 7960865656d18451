"""Turns a sharded module back into an ordinary one."""

import gc
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.layout import has_sharded_parameters, is_sharded
from lightning_lockstep.sharding.foreign_collectives import restore_collectives_unless_needed
from lightning_lockstep.sharding.global_hooks import remove_unless_needed
from lightning_lockstep.sharding.model import sharded_models
from lightning_lockstep.sharding.optimizers import follow_unsharded
from lightning_lockstep.sharding.plain import make_plain
from lightning_lockstep.sharding.setup.options import check_switches
from lightning_lockstep.sharding.tensors.identity import become, can_keep_object, users_attributes
from lightning_lockstep.sharding.tensors.whole import gather_whole

M = TypeVar("M", bound=nn.Module)


def unshard(module: M, *, offload_to_cpu: bool = False) -> M:
    """Give a sharded module whole parameters and its own classes back, in place, and return it. Every rank calls it.

    The parameters stay the same objects, and its optimizers go on working. Nothing of ours stays on it, so training
    it on several ranks takes a new set-up.

    Args:
        offload_to_cpu: Leave the module on the CPU. The device then holds one whole parameter at a time.
    """
    check_switches({"offload_to_cpu": offload_to_cpu})
    models = sharded_models(module)
    layers = list(module.modules())
    for model in models:
        if model.root not in layers:
            raise ValueError(
                f"This {type(module).__name__} is part of a sharded {type(model.root).__name__}. Unshard that, or take "
                "a copy of the part with copy.deepcopy and unshard the copy."
            )
        if any(unit.is_running for unit in model.units):
            raise RuntimeError("A model cannot be unsharded inside its forward pass or step. Use summon_full_params.")
    if models or has_sharded_parameters(module):
        ParallelContext.current().control.sync(f"unsharding {type(module).__name__}")
        for model in models:
            model.end()
        made_whole = _make_whole(module, torch.device("cpu") if offload_to_cpu else None)
        for layer in layers:
            make_plain(layer)
            torch_compat.forget_fully_sharded(layer)
        remove_unless_needed(*models)
        restore_collectives_unless_needed()
        for optimizer in _all_optimizers():
            follow_unsharded(optimizer, made_whole)
    return module.cpu() if offload_to_cpu else module


def _all_optimizers() -> list[Optimizer]:
    """Find the optimizers of this process. Nothing but the garbage collector leads from a parameter to its own."""
    return [each for each in gc.get_objects() if issubclass(type(each), Optimizer) and "param_groups" in vars(each)]


@torch.inference_mode(False)
def _make_whole(module: nn.Module, device: torch.device | None) -> dict[Tensor, Tensor]:
    """Give the sharded parameters whole values. Returns what stands in the place of each, which is mostly itself."""

    def whole(tensor: Tensor) -> Tensor:
        return gather_whole(tensor).to(device, copy=True)  # without the padding

    # All are gathered before the first is put in place, so that running out of memory leaves the model whole.
    made_whole: dict[Tensor, Tensor] = {}
    for sharded in filter(is_sharded, module.parameters()):
        made_whole[sharded] = nn.Parameter(whole(sharded), sharded.requires_grad)
        made_whole[sharded].grad = whole(sharded.grad) if is_sharded(sharded.grad) else None
    for old, new in made_whole.items():
        if can_keep_object(old):
            become(old, new)
            made_whole[old] = old
        else:
            vars(new).update(users_attributes(old))
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, made_whole.get(parameter, parameter))
    return made_whole
