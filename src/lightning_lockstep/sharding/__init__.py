"""A module under FSDP2."""

from lightning_lockstep.sharding.build import shard, shard_with
from lightning_lockstep.sharding.estimate import estimate
from lightning_lockstep.sharding.full_params import summon_full_params
from lightning_lockstep.sharding.mesh import Mesh, build_mesh
from lightning_lockstep.sharding.model import ShardedModel, sharded_models, sharded_modules
from lightning_lockstep.sharding.optimizers import adopt_optimizer, clip_grad_norm_, clip_grad_value_
from lightning_lockstep.sharding.options import ShardingOptions
from lightning_lockstep.sharding.pretrained import load_pretrained

__all__ = [
    "Mesh",
    "ShardedModel",
    "ShardingOptions",
    "adopt_optimizer",
    "build_mesh",
    "clip_grad_norm_",
    "clip_grad_value_",
    "estimate",
    "load_pretrained",
    "shard",
    "shard_with",
    "sharded_models",
    "sharded_modules",
    "summon_full_params",
]
