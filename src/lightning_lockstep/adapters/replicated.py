"""The DDP strategy's arguments, and how it wraps a module."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_lockstep.adapters.base import Strategy
from lightning_lockstep.agreement import Safeguards, compare_models
from lightning_lockstep.comm.world import DEFAULT_TIMEOUT
from lightning_lockstep.compression import Compressor
from lightning_lockstep.replication import ReplicatedModule, TorchHook
from lightning_lockstep.sharding import sharded_modules
from lightning_lockstep.sharding.options import refuse_unknown

_WRAPPER_OPTIONS = inspect.signature(DistributedDataParallel).parameters.keys() - {"module", "device_ids"}


class Replicated(Strategy):
    def __init__(
        self,
        accelerator: Any = None,
        parallel_devices: Any = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        *,
        precision: Any = None,
        ddp_comm_state: Any = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        model_averaging_period: int | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta | None = DEFAULT_TIMEOUT,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        find_unused_parameters: bool | None = None,
        static_graph: bool | None = None,
        gradient_as_bucket_view: bool | None = None,
        broadcast_buffers: bool | None = None,
        bucket_cap_mb: float | None = None,
        compression: str | Compressor | None = None,
        shared_memory: bool = True,
        state_dict_type: Literal["full", "sharded"] = "full",
        async_save: bool = False,
        safeguards: Safeguards | None = None,
        **wrapper_options: Any,
    ) -> None:
        """docs/options.md describes each argument. Those not named here go to `DistributedDataParallel`."""
        refuse_unknown(wrapper_options.keys(), {*_WRAPPER_OPTIONS, *_own_arguments()})
        self._torch_hook = TorchHook(ddp_comm_state, ddp_comm_hook, ddp_comm_wrapper, model_averaging_period)
        if compression is not None and (ddp_comm_hook is not None or wrapper_options.get("mixed_precision")):
            raise ValueError("compression cannot be combined with ddp_comm_hook or mixed_precision. Pass one of them.")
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
        # The common ones are spelt out for LightningCLI, which takes only named arguments under `init_args`.
        common: dict[str, Any] = {
            "find_unused_parameters": find_unused_parameters,
            "static_graph": static_graph,
            "gradient_as_bucket_view": gradient_as_bucket_view,
            "broadcast_buffers": broadcast_buffers,
            "bucket_cap_mb": bucket_cap_mb,
        }
        self._ddp_kwargs = wrapper_options | {name: value for name, value in common.items() if value is not None}

    def wrap_module(self, module: nn.Module) -> nn.Module:
        self._check_module(module)
        device = self.root_device
        with _on_side_stream(device):
            return ReplicatedModule(
                module,
                device_ids=None if device.type == "cpu" else [device.index],
                averager=self._averager_for(module),
                torch_hook=self._torch_hook,
                safeguards=self._safeguards,
                **(self._wrapper_defaults(module) | self._ddp_kwargs),
            )

    def _wrapper_defaults(self, module: nn.Module) -> dict[str, Any]:
        return {}

    def _check_module(self, module: nn.Module) -> None:
        if sharded_modules(module):
            raise ValueError("This model is sharded. Use strategy='fsdp', or load its checkpoint into a new model.")
        if self._safeguards.compare_models and "process_group" not in self._ddp_kwargs:
            compare_models(module)


@contextlib.contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """As in Lightning: CUDA graphs need DDP to be built on a side stream."""
    if device.type == "cpu":
        yield
        return
    main, side = torch.accelerator.current_stream(device), torch.Stream(device)
    side.wait_stream(main)
    with side:
        yield
    main.wait_stream(side)


def _own_arguments() -> set[str]:
    return inspect.signature(Replicated.__init__).parameters.keys() - {"self", "wrapper_options"}
