"""Sets up a model that is sharded already: by `shard`, or by an earlier run such as `fit` before `test`.

Its units and its mesh are fixed, so options that would change them are refused. Recomputation and compiling can still
be added, and `keep_gradients_sharded` can change.
"""

from dataclasses import replace

from torch import nn

from lightning_lockstep.context import ParallelContext
from lightning_lockstep.sharding.compilation import compile_blocks
from lightning_lockstep.sharding.model import ShardedModel, sharded_models, sharded_modules
from lightning_lockstep.sharding.recomputation import recompute_each
from lightning_lockstep.sharding.running.experts import is_resident
from lightning_lockstep.sharding.setup.options import ShardingOptions
from lightning_lockstep.sharding.setup.placement import place_again
from lightning_lockstep.sharding.setup.plan import plan_recomputation
from lightning_lockstep.sharding.setup.policies import apply_policy
from lightning_lockstep.sharding.setup.precision import Precision


def set_up_again(
    root: nn.Module, options: ShardingOptions, context: ParallelContext, precision: Precision
) -> ShardedModel:
    """Bring the sharded model of `root` into a new run, and return it. Every rank calls it."""
    model = sharded_models(root)[0]
    conflicts = _conflicts(model, options, context, precision)
    if conflicts:
        raise ValueError(
            f"This model is already sharded, with another {conflicts[0]}. Use the same settings, or call "
            "lockstep.unshard(model) on every rank first."
        )
    model.options = replace(model.options, keep_gradients_sharded=options.keep_gradients_sharded)
    if model.options.activation_checkpointing_policy is None:
        recompute_each(plan_recomputation(root, options))
        model.options = replace(model.options, activation_checkpointing_policy=options.activation_checkpointing_policy)
    model.context = context
    compile_blocks(root, options.compile_units, [unit for unit in sharded_modules(root) if not is_resident(unit)])
    context.control.together("placing a sharded model", lambda: place_again(root, context.device))
    return model


def _conflicts(
    model: ShardedModel, options: ShardingOptions, context: ParallelContext, precision: Precision
) -> list[str]:
    """The names of the options that ask for something else than the model has. One that is None asks for nothing."""
    earlier = model.options

    def is_other_value(name: str) -> bool:
        # By their text, as True and 1 are different settings.
        return getattr(options, name) is not None and repr(getattr(options, name)) != repr(getattr(earlier, name))

    def picks_other_modules(name: str) -> bool:
        if getattr(options, name) is None:
            return False
        return _picked(model.root, earlier, name) != _picked(model.root, options, name)

    is_other_compressor = type(options.compression) is not type(model.averager.compressor)
    may_add_recomputation = earlier.activation_checkpointing_policy is None and earlier.compile_units is False
    differs = {
        "tensor_parallel_size": model.dims.layer.size != context.dims.layer.size,
        "sharding_strategy": earlier.mode != options.mode,
        "device_mesh": model.dims.shape != context.dims.shape or model.context.device != context.device,
        "precision": model.precision != precision,
        "cpu_offload": earlier.offloads != options.offloads,
        "compression": options.compression is not None and is_other_compressor,
        "reshard_after_forward": is_other_value("reshard_after_forward"),
        "weight_compression": is_other_value("weight_compression"),
        "expert_parallel": options.expert_parallel not in (None, bool(earlier.expert_parallel)),
        "auto_wrap_policy": picks_other_modules("auto_wrap_policy"),
        "activation_checkpointing_policy": (
            picks_other_modules("activation_checkpointing_policy") and not may_add_recomputation
        ),
    }
    return [name for name in differs if differs[name]]


def _picked(root: nn.Module, options: ShardingOptions, name: str) -> list[nn.Module] | None:
    policy = getattr(options, name)
    return None if policy is None else apply_policy(name, policy, root)
