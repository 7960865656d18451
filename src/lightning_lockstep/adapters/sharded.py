"""The FSDP strategy's arguments, and how it shards a module."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_lockstep.adapters.run import Run, take_common_arguments
from lightning_lockstep.comm.world import DEFAULT_TIMEOUT
from lightning_lockstep.compression import Compressor
from lightning_lockstep.context import Mesh, ParallelContext
from lightning_lockstep.control import Safeguards
from lightning_lockstep.sharding.setup.build import shard_with
from lightning_lockstep.sharding.setup.mesh import choose_device, mesh_shape, with_mesh
from lightning_lockstep.sharding.setup.options import ShardingOptions
from lightning_lockstep.sharding.setup.precision import AUTOCAST_DTYPES, Precision


def init_fsdp(
    self: Any,
    accelerator: Any = None,
    parallel_devices: Any = None,
    cluster_environment: Any = None,
    checkpoint_io: Any = None,
    precision_plugin: Any = None,
    *,
    precision: Any = None,
    process_group_backend: str | None = None,
    timeout: timedelta | None = DEFAULT_TIMEOUT,
    start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
    sharding_strategy: Any = "FULL_SHARD",
    auto_wrap_policy: Any = None,
    activation_checkpointing_policy: Any = None,
    activation_checkpointing: Any = None,
    mixed_precision: Any = None,
    cpu_offload: Any = None,
    device_mesh: Any = None,
    ignored_modules: Any = None,
    ignored_states: Any = None,
    param_init_fn: Callable[[nn.Module], None] | None = None,
    sync_module_states: bool = True,
    keep_gradients_sharded: bool = False,
    forward_prefetch: bool | None = None,
    backward_prefetch: Any = "BACKWARD_PRE",
    compression: str | Compressor | None = None,
    shared_memory: bool = True,
    state_dict_type: Literal["full", "sharded"] = "full",
    async_save: bool = False,
    safeguards: Safeguards | None = None,
    **other_options: Any,
) -> None:
    """docs/options.md describes each argument."""
    arguments = {name: value for name, value in locals().items() if name not in ("self", "other_options")}
    known = set(arguments)
    if (older := arguments.pop("activation_checkpointing")) is not None:  # Lightning's older spelling
        if activation_checkpointing_policy is not None:
            raise ValueError("Pass activation_checkpointing_policy or activation_checkpointing, not both.")
        arguments["activation_checkpointing_policy"] = [older] if isinstance(older, type) else older
    settings, lightning_arguments = take_common_arguments(arguments, self.namespace)
    self._sharding = Sharding(ShardingOptions.from_arguments(arguments | other_options, known), settings.compression)
    self._assemble(settings, lightning_arguments)


@dataclass
class Sharding:
    options: ShardingOptions
    compressor: Compressor | None

    def __post_init__(self) -> None:
        if self.options.mode.name in ("FULL_SHARD", "SHARD_GRAD_OP"):
            self._check_compression(self.options.mode.name)

    def check(self, precision: Any, nodes: int, ranks_per_node: int) -> None:
        """What can be refused before the ranks connect."""
        if any(cls.__name__ == "FSDPPrecision" for cls in type(precision).__mro__):
            raise ValueError(f"FSDPPrecision serves FSDP1 only. Pass precision={precision.precision!r} in its place.")
        replicas, shards = mesh_shape(self.options, nodes * ranks_per_node, ranks_per_node)
        if replicas == 1 and shards > 1:
            self._check_compression(f"{self.options.mode.name} with one replica")

    def add_mesh(self, run: Run, ranks_per_node: int) -> Mesh:
        run.started = with_mesh(run.context, self.options, ranks_per_node)
        assert run.started.mesh is not None
        return run.started.mesh

    def wrap(self, module: nn.Module, run: Run, precision: Any, split_root: bool = False) -> nn.Module:
        context = run.context
        context.control.together("choosing a device", lambda: self._check_device(module, context))
        dtypes = Precision.resolve(self.options.mixed_precision, AUTOCAST_DTYPES.get(precision.precision))
        model = shard_with(module, self.options, context, dtypes, split_root)
        if self.compressor and any(isinstance(p, DTensor) and p.device_mesh.ndim > 1 for p in module.parameters()):
            raise ValueError(
                "compression cannot reach the replicas of a module that fully_shard has put on a 2-D mesh. Give "
                "fully_shard the mesh's last dimension only, or leave the sharding to this strategy."
            )
        model.reducer.averager = run.averager_for(module, precision)
        return module

    def _check_device(self, module: nn.Module, context: ParallelContext) -> None:
        device, wanted, rank = context.device, self.options.device_id, context.world.rank
        devices, backend = {parameter.device for parameter in module.parameters()}, str(torch.distributed.get_backend())
        if choose_device(device if wanted is None else wanted, devices, backend, rank) != device:
            raise ValueError(f"device_id={wanted!r}, but rank {rank} runs on {device}. Leave device_id out.")

    def _check_compression(self, layout: str) -> None:
        if self.compressor is not None and not self.compressor.scatters:
            raise ValueError(
                f"{type(self.compressor).__name__} compresses what replicas exchange, and {layout} has no such "
                "traffic. Use sharding_strategy='HYBRID_SHARD' with several replicas, DDP, or compression='bf16'."
            )


@contextlib.contextmanager
def init_context(empty_init: bool | None, precision_context: Any) -> Iterator[None]:
    """Weights are not made on the device, which may hold a shard of them only."""
    with torch.device("meta") if empty_init else contextlib.nullcontext(), precision_context:
        yield
