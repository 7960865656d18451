"""Shards a module: plan, agree, take rank 0's values, `fully_shard`, and fill what was on the meta device."""

import logging
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lightning_lockstep import torch_compat
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Safeguards
from lightning_lockstep.replication.batchnorm import enable_cpu_sync_batchnorm
from lightning_lockstep.replication.state import broadcast_tensors, compare_models
from lightning_lockstep.sharding.compilation import compile_blocks
from lightning_lockstep.sharding.foreign_code import keep_working
from lightning_lockstep.sharding.global_hooks import install_for
from lightning_lockstep.sharding.model import ShardedModel, sharded_models, sharded_modules
from lightning_lockstep.sharding.plain import copy_as_plain
from lightning_lockstep.sharding.recomputation import recompute_in_backward
from lightning_lockstep.sharding.running.unit import unit_of
from lightning_lockstep.sharding.setup.initialise import allocate, initialise
from lightning_lockstep.sharding.setup.mesh import Resharding, choose_device, count_ranks_per_node, with_shards
from lightning_lockstep.sharding.setup.options import ShardingOptions, check_can_scatter
from lightning_lockstep.sharding.setup.placement import move_in_place, place_again, place_metrics
from lightning_lockstep.sharding.setup.plan import Plan, plan_units
from lightning_lockstep.sharding.setup.policies import apply_policy, outermost_callables
from lightning_lockstep.sharding.setup.precision import Precision
from lightning_lockstep.sharding.setup.quantised import quantise_on, take_first_ranks_scales
from lightning_lockstep.sharding.setup.replacements import named_tensors, note_replacement, replacement_of
from lightning_lockstep.sharding.tensors.sharded import ShardedTensor

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)


def shard(module: M, **options: Any) -> M:
    """Shard `module` in place over the default process group, and return it. Every rank calls it.

    It takes the sharding options of `FSDPStrategy`, `compression` and `device_id`.
    """
    checked = ShardingOptions.from_arguments(options)
    devices = {tensor.device for tensor in named_tensors(module).values()}

    def take_device() -> torch.device:
        device = choose_device(
            checked.device_id, devices, str(dist.get_backend()), ParallelContext.current().dims.model.rank
        )
        if device.type != "cpu":  # nccl works on the current one
            torch.accelerator.set_device_index(device)
        return device

    context = ParallelContext.current()
    context = replace(
        context, device=context.control.together("choosing a device", take_device), safeguards=Safeguards()
    )
    context.try_device()
    context.control.start_watchdog(None, matches_calls=True)
    dims = replace(context.dims, ranks_per_node=count_ranks_per_node(context))
    context = with_shards(replace(context, dims=dims), checked)
    if context.dims.replicate.size == 1 and context.dims.shard.size > 1:
        check_can_scatter(checked.compression, f"{checked.mode.name} with one replica")
    shard_with(module, checked, context, Precision.resolve(checked.mixed_precision, None))
    return module


def shard_with(
    root: nn.Module, options: ShardingOptions, context: ParallelContext, precision: Precision, split_root: bool = False
) -> ShardedModel:
    torch_compat.require(torch_compat.Feature.FSDP)
    dims, together = context.dims, context.control.together
    resharding = Resharding.of(options, context)
    if context.safeguards.compare_models:
        compare_models(root, context)
    if unit_of(root) is not None:
        model = sharded_models(root)[0]
        _refuse_other_layout(model, options, context, precision)
        if model.options.activation_checkpointing_policy is None:
            _recompute(root, options)
            model.options = replace(
                model.options, activation_checkpointing_policy=options.activation_checkpointing_policy
            )
        model.context = context
        compile_blocks(root, options.compile_units, sharded_modules(root))
        together("placing a sharded model", lambda: place_again(root, context.device))
        return model
    _refuse_unshardable(root)
    together("placing metrics", lambda: place_metrics(root, context.device))
    quantise_on(root, context.device)
    plan = plan_units(root, options, precision, split_root)
    _recompute(root, options)
    compile_blocks(root, options.compile_units, [*plan.units, *sharded_modules(root)])
    if context.speaks_for_all and plan.units:
        log.info(f"{options.mode.name}, {dims.replicate.size} x {dims.shard.size} ranks: {plan.describe(root)}.")
    enable_cpu_sync_batchnorm(root, context.device)

    on_meta = {name for name, tensor in named_tensors(root).items() if tensor.is_meta}
    if options.sync_module_states:
        # Rank 0 may hold real weights where the others hold none.
        mine, on_meta = on_meta, context.control.sync("comparing what is on the meta device", on_meta)[0]
        together("taking rank 0's weights", lambda: _match_rank_zero(root, mine - on_meta, on_meta - mine))
        if mine != on_meta:
            plan = plan_units(root, options, precision, split_root)
        take_first_ranks_scales(root, context.group(dims.model))
    before = dict(root.named_parameters())
    _shard_units(root, plan, options, context, precision, resharding, split_root)
    for name, parameter in root.named_parameters():
        if parameter is not before[name]:
            note_replacement(before[name], parameter)
    del before, plan

    offloaded = torch.device("cpu") if options.offloads else context.device
    allocate(root, on_meta, lambda tensor: offloaded if isinstance(tensor, DTensor) else context.device)
    torch_compat.let_fsdp_adopt_parameters(root)
    torch_compat.learn_marks(dims.shard_mesh)
    model = ShardedModel(root, options, precision, resharding, context)
    if on_meta:
        initialise(root, context, on_meta, options.param_init_fn)
    precision.cast_buffers(root)
    for module in root.modules():
        if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            keep_working(module)
        copy_as_plain(module)
    torch_compat.hide_fsdp_from_generate(root)
    install_for(model)
    return model


def _recompute(root: nn.Module, options: ShardingOptions) -> None:
    if options.activation_checkpointing_policy is not None:
        for module in apply_policy("activation_checkpointing_policy", options.activation_checkpointing_policy, root):
            recompute_in_backward(module)


def _shard_units(
    root: nn.Module,
    plan: Plan,
    options: ShardingOptions,
    context: ParallelContext,
    precision: Precision,
    resharding: Resharding,
    split_root: bool,
) -> None:
    """Tensors go to the device one unit at a time, so the whole model never has to fit there."""
    group, mesh = context.group(context.dims.model), context.dims.shard_mesh

    def place(tensors: list[Any]) -> None:
        move_in_place(tensors, context.device)
        if options.sync_module_states:
            broadcast_tensors([tensor for tensor in tensors if not tensor.is_meta], group)

    place([*root.buffers(), *(parameter for parameter in root.parameters() if parameter in plan.whole)])
    outermost = {root, *(outermost_callables(root) if split_root else ())}
    for module, parameters in plan.units.items():
        for parameter in parameters:
            parameter.data = parameter.data.contiguous()  # FSDP2 refuses channels_last
        place(parameters)
        unit: Any = fully_shard(
            module,
            mesh=mesh,
            # The root's backward pass begins as its forward pass ends.
            reshard_after_forward=resharding.after_forward and (None if module is root else True),
            mp_policy=precision.policy(module, module in outermost),
            offload_policy=options.offload_policy(context.device),
            ignored_params=plan.whole,
        )
        torch_compat.keep_class_name(unit)
        if options.backward_prefetch is None:
            unit.set_modules_to_backward_prefetch([unit])  # an empty list would mean the default
        if options.auto_wrap_policy is None and module is not root and _is_torchs_leaf(module):
            module.__class__ = torch_compat.original_class(module)  # code tests `type(layer) is nn.Linear`
        for parameter in parameters:
            # Let the whole weights go now, although an optimizer may hold the old parameter.
            parameter.data = parameter.data.new_full((), torch.nan if parameter.is_floating_point() else 0).expand(
                parameter.shape
            )


def _is_torchs_leaf(module: nn.Module) -> bool:
    return torch_compat.original_class(module).__module__.startswith("torch.nn.") and not list(module.children())


def _match_rank_zero(root: nn.Module, real_there: set[str], meta_there: set[str]) -> None:
    if meta_there:
        raise RuntimeError(f"{min(meta_there)} is on the meta device on rank 0 only. Give rank 0 the real weights.")
    allocate(root, real_there, lambda _: torch.device("cpu"), marked=False)


def _refuse_unshardable(root: nn.Module) -> None:
    if any(model.own_averager is not None for model in sharded_models(root)):
        raise ValueError(
            "A part of this model was sharded with compression, which serves a model as a whole. Pass it to the "
            "strategy, or to the outermost call of shard."
        )
    in_units = {p for module in sharded_modules(root) for p in torch_compat.FsdpUnit(module).parameters}
    for name, parameter in root.named_parameters():
        if replacement_of(parameter) is not parameter or (
            isinstance(parameter, ShardedTensor) and parameter not in in_units
        ):
            raise ValueError(
                f"{name} belongs to, or was copied from, another sharded model. Put modules that share weights into "
                "one parent and set that up; copy a model before it is set up."
            )
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name} has no shape yet. Run one forward pass before the model is sharded.")


def _refuse_other_layout(
    model: ShardedModel, options: ShardingOptions, context: ParallelContext, precision: Precision
) -> None:
    differences = {
        "sharding_strategy": model.options.mode != options.mode,
        "device_mesh": (model.dims.shape, model.context.device) != (context.dims.shape, context.device),
        "precision": model.precision != precision,
        "cpu_offload": model.options.offloads != options.offloads,
        "compression": options.compression is not None
        and type(options.compression) is not type(model.averager.compressor),
        **{
            name: repr(getattr(options, name)) not in ("None", repr(getattr(model.options, name)))
            for name in ("reshard_after_forward", "weight_compression")
        },
        **{
            name: _picks(model.root, model.options, name) != _picks(model.root, options, name)
            for name in ("auto_wrap_policy", "activation_checkpointing_policy")
            if getattr(options, name) is not None
        },
    }
    if model.options.activation_checkpointing_policy is None and model.options.compile_units is False:
        differences.pop("activation_checkpointing_policy", None)  # it can be added
    for name, differs in differences.items():
        if differs:
            raise ValueError(
                f"This model is already sharded, with another {name}. Use the same settings, or save a checkpoint and "
                "load it into a new model."
            )
    model.options = replace(model.options, keep_gradients_sharded=options.keep_gradients_sharded)


def _picks(root: nn.Module, options: ShardingOptions, name: str) -> list[nn.Module] | None:
    policy = getattr(options, name)
    return None if policy is None else apply_policy(name, policy, root)
