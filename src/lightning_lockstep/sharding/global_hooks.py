"""The hooks and patches that apply to the whole process. They are installed for as long as a sharded model exists."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import has_sharded_parameters
from lightning_lockstep.patches import Patches, SharedPatch
from lightning_lockstep.replication.batchnorm.interception import serving_sync_batchnorm
from lightning_lockstep.sharding import fsdp1_methods, optimizers
from lightning_lockstep.sharding.export import exporting_plain_models
from lightning_lockstep.sharding.full_params import summon_full_params
from lightning_lockstep.sharding.living import living_models
from lightning_lockstep.sharding.model import ShardedModel
from lightning_lockstep.sharding.running.backward import begin_passes
from lightning_lockstep.sharding.tensors.identity import swap_tensors

_Summon = Callable[..., AbstractContextManager[object]]

_ADD_PARAM_GROUP = SharedPatch(torch.optim.Optimizer, "add_param_group", optimizers.add_param_group)

_installed = Patches()


def install_for(model: ShardedModel) -> None:
    """Count `model` among the living ones. The first of them installs the hooks."""
    if not living_models:
        _installed.close()
        # These reach every optimizer of sharded parameters, whoever built it and whenever.
        _installed.callback(register_optimizer_step_pre_hook(optimizers.before_step).remove)
        _installed.callback(register_optimizer_step_post_hook(optimizers.after_step).remove)
        _installed.enter_context(_ADD_PARAM_GROUP.in_use())
        _installed.wrap(torch.autograd, torch_compat.RUN_BACKWARD, _run_backward)
        _installed.wrap(torch.utils, "swap_tensors", swap_tensors)
        _installed.enter_context(serving_sync_batchnorm())
        _installed.enter_context(exporting_plain_models())
        summon = _for_our_models(FullyShardedDataParallel.summon_full_params)
        _installed.set(FullyShardedDataParallel, "summon_full_params", staticmethod(summon))
        _installed.wrap(FullyShardedDataParallel, "state_dict_type", fsdp1_methods.state_dict_type)
    living_models.add(model)


def remove_unless_needed(*gone: ShardedModel) -> None:
    """Forget the models that are `gone`, and remove the hooks if no other is left."""
    living_models.difference_update(gone)
    if not living_models:
        _installed.close()


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _run_backward(
    run: Callable[..., object], roots: Sequence[Tensor | GradientEdge], *args: Any, **kwargs: Any
) -> object:
    """Let the models look at a backward pass before its first node. See Note [Exits].

    torch has no hook for that, and a loss need not pass through anything that we could put one on.
    """
    with contextlib.ExitStack() as hooks:
        for root in roots:
            node = root.grad_fn if isinstance(root, Tensor) else root.node
            if node is not None:
                hooks.enter_context(node.register_prehook(_begin_backward))
        return run(roots, *args, **kwargs)


def _begin_backward(_: object) -> None:
    models = [model for model in living_models if model.units[0].model is model]  # or a larger one has their units
    begin_passes(sorted(models, key=lambda model: model.number))  # in one order on all ranks


def _for_our_models(original: _Summon) -> _Summon:
    """Extend FSDP1's `summon_full_params` to our models. It would find nothing to do, and leave them sharded."""

    def summon(
        module: nn.Module,
        recurse: bool = True,
        writeback: bool = True,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> AbstractContextManager[object]:
        if not has_sharded_parameters(module):
            return original(module, recurse, writeback, rank0_only, offload_to_cpu, with_grads)
        if with_grads:
            raise ValueError(
                "with_grads=True is not supported. Outside the context, `.grad` acts as the whole gradient."
            )
        return summon_full_params(module, writeback=writeback, rank0_only=rank0_only, offload_to_cpu=offload_to_cpu)

    return summon
