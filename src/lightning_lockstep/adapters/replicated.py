"""The DDP strategy's arguments, and how it wraps a module."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_lockstep.adapters.run import Run, take_common_arguments
from lightning_lockstep.comm.world import DEFAULT_TIMEOUT
from lightning_lockstep.compression import Compressor
from lightning_lockstep.context import ParallelContext
from lightning_lockstep.control import Safeguards
from lightning_lockstep.replication.state import compare_models
from lightning_lockstep.replication.torch_hooks import TorchHook
from lightning_lockstep.replication.wrapper import ReplicatedModule
from lightning_lockstep.sharding.model import sharded_modules
from lightning_lockstep.sharding.setup.options import refuse_unknown

_WRAPPER_OPTIONS = inspect.signature(DistributedDataParallel).parameters.keys() - {"module", "device_ids"}


def init_ddp(
    self: Any,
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
    arguments = {name: value for name, value in locals().items() if name not in ("self", "wrapper_options")}
    refuse_unknown(wrapper_options.keys(), {*_WRAPPER_OPTIONS, *arguments})
    hook = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period")
    self._replication = Replication(TorchHook(*map(arguments.pop, hook)))
    if compression is not None and (ddp_comm_hook is not None or wrapper_options.get("mixed_precision")):
        raise ValueError("compression cannot be combined with ddp_comm_hook or mixed_precision. Pass one of them.")
    self._assemble(*take_common_arguments(arguments, self.namespace))
    # The rest are torch's. They are spelt out for LightningCLI, which takes only named arguments under `init_args`.
    self._ddp_kwargs = wrapper_options | {name: value for name, value in arguments.items() if value is not None}


@dataclass
class Replication:
    torch_hook: TorchHook

    def wrap(self, module: nn.Module, run: Run, precision: Any, options: dict[str, Any]) -> nn.Module:
        context, averager = run.context, run.averager_for(module, precision)
        self.check(module, context, options)
        options = {"device_ids": None if context.device.type == "cpu" else [context.device.index], **options}
        with _on_side_stream(context.device):
            return ReplicatedModule(module, averager=averager, torch_hook=self.torch_hook, context=context, **options)

    def check(self, module: nn.Module, context: ParallelContext, options: dict[str, Any]) -> None:
        if sharded_modules(module):
            raise ValueError("This model is sharded. Use strategy='fsdp', or load its checkpoint into a new model.")
        if context.safeguards.compare_models and "process_group" not in options:
            compare_models(module, context)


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
