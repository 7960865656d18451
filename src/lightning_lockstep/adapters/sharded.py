"""The FSDP strategy's arguments, and how it shards a module."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_lockstep.adapters.base import Strategy
from lightning_lockstep.agreement import Safeguards, together
from lightning_lockstep.comm.world import DEFAULT_TIMEOUT
from lightning_lockstep.compression import Compressor
from lightning_lockstep.sharding import Mesh, ShardingOptions, build_mesh, shard_with
from lightning_lockstep.sharding.mesh import choose_device, mesh_shape
from lightning_lockstep.sharding.precision import AUTOCAST_DTYPES, Precision


class Sharded(Strategy):
    _mesh: Mesh | None = None

    def __init__(
        self,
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
        if activation_checkpointing is not None:  # Lightning's older spelling
            if activation_checkpointing_policy is not None:
                raise ValueError("Pass activation_checkpointing_policy or activation_checkpointing, not both.")
            is_class = isinstance(activation_checkpointing, type)
            activation_checkpointing_policy = [activation_checkpointing] if is_class else activation_checkpointing
        arguments = {
            "sharding_strategy": sharding_strategy,
            "auto_wrap_policy": auto_wrap_policy,
            "activation_checkpointing_policy": activation_checkpointing_policy,
            "mixed_precision": mixed_precision,
            "cpu_offload": cpu_offload,
            "device_mesh": device_mesh,
            "ignored_modules": ignored_modules,
            "ignored_states": ignored_states,
            "param_init_fn": param_init_fn,
            "sync_module_states": sync_module_states,
            "keep_gradients_sharded": keep_gradients_sharded,
            "forward_prefetch": forward_prefetch,
            "backward_prefetch": backward_prefetch,
        }
        own = inspect.signature(Sharded.__init__).parameters.keys() - {"self", "other_options"}
        self._options = ShardingOptions.from_arguments(arguments | other_options, also_known=own)
        self._init_lockstep(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            precision=precision,
            process_group_backend=process_group_backend,
            timeout=timeout,
            start_method=start_method,
            compression=compression,
            shared_memory=shared_memory,
            state_dict_type=state_dict_type,
            async_save=async_save,
            safeguards=safeguards,
        )
        if self._options.mode.name in ("FULL_SHARD", "SHARD_GRAD_OP"):
            self._check_compression(self._options.mode.name)

    def setup_environment(self) -> None:
        if any(cls.__name__ == "FSDPPrecision" for cls in type(self._precision_in_use).__mro__):
            raise ValueError(
                f"FSDPPrecision serves FSDP1 only. Pass precision={self._precision_in_use.precision!r} in its place."
            )
        world_size = self.num_nodes * self.num_processes
        replicas, _ = mesh_shape(self._options, world_size, self.num_processes)
        if replicas == 1 and world_size > 1:
            self._check_compression(f"{self._options.mode.name} with one replica")
        super().setup_environment()
        self._mesh = build_mesh(self._options, self.root_device, self.num_processes)

    def wrap_module(self, module: nn.Module) -> nn.Module:
        assert self._mesh is not None
        together("choosing a device", lambda: self._check_device(module))
        autocast_dtype = AUTOCAST_DTYPES.get(self._precision_in_use.precision)
        precision = Precision.resolve(self._options.mixed_precision, autocast_dtype)
        model = shard_with(module, self._options, self._mesh, precision, self._safeguards, self._splits_root(module))
        if self._compressor is not None and any(
            isinstance(p, DTensor) and p.device_mesh.ndim > 1 for p in module.parameters()
        ):
            raise ValueError(
                "compression cannot reach the replicas of a module that fully_shard has put on a 2-D mesh. Give "
                "fully_shard the mesh's last dimension only, or leave the sharding to this strategy."
            )
        model.safeguards = self._safeguards
        model.reducer.averager = self._averager_for(module)
        return module

    def _splits_root(self, module: nn.Module) -> bool:
        return False

    @contextlib.contextmanager
    def _init_context(self, empty_init: bool | None, precision_context: Any) -> Iterator[None]:
        """Weights are not made on the device, which may hold a shard of them only."""
        with torch.device("meta") if empty_init else contextlib.nullcontext(), precision_context:
            yield

    def _check_device(self, module: nn.Module) -> None:
        device, wanted = self.root_device, self._options.device_id
        devices = {parameter.device for parameter in module.parameters()}
        chosen = choose_device(
            device if wanted is None else wanted, devices, self.process_group_backend, self.global_rank
        )
        if chosen != device:
            raise ValueError(
                f"device_id={wanted!r}, but rank {self.global_rank} runs on {device}. Leave device_id out."
            )

    def _check_compression(self, layout: str) -> None:
        if self._compressor is not None and not self._compressor.scatters:
            raise ValueError(
                f"{type(self._compressor).__name__} compresses what replicas exchange, and {layout} has no such "
                "traffic. Use sharding_strategy='HYBRID_SHARD' with several replicas, DDP, or compression='bf16'."
            )
