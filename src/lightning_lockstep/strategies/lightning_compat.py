"""Where Lightning's DDP strategy and its connectors assume something that a sharded model cannot grant."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.contract import Namespace


def strategy_registry(namespace: Namespace) -> Any:
    return namespace.find("strategies:STRATEGY_REGISTRY" if namespace.is_fabric else "strategies:StrategyRegistry")


def allow_fsdp_names_on_cpu(namespace: Namespace, patches: Patches) -> None:
    """Let "fsdp" reach the registry without a GPU. Both connectors refuse the name before they look there."""
    if namespace.is_fabric:
        patches.set(namespace.find("connector:"), "_FSDP_ALIASES", ())
        return
    names = namespace.find("strategies:FSDPStrategy").get_registered_strategies()
    stock = list(names)
    names.clear()
    patches.callback(names.extend, stock)


def set_device_mesh(module: nn.Module | None, mesh: DeviceMesh) -> None:
    """Set what a LightningModule's `self.device_mesh` answers."""
    if module is not None:
        vars(module)["_device_mesh"] = mesh


def set_device(namespace: Namespace, module: nn.Module, device: torch.device) -> None:
    """Set what `self.device` answers. Lightning sets it as it moves a model, which sharding does in its place."""
    for inner in module.modules():
        if isinstance(inner, namespace.find("core:LightningModule")):
            vars(inner)["_device"] = device


def call_as_forward(
    model: nn.Module, module: nn.Module, step: str, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    """Run a step method where `forward` would run, between the hooks."""
    with Patches() as patches:

        def run_step(*args: Any, **kwargs: Any) -> Any:
            patches.close()
            return getattr(module, step)(*args, **kwargs)

        patches.set(module, "forward", run_step)
        return model(*args, **kwargs)


def model_already_set_up(strategy: Any) -> Patches:
    """Let DDP's `setup` build the optimizers, but neither convert, move, wrap nor broadcast the model."""
    patches = Patches()
    module = strategy.lightning_module
    patches.set(strategy, "_layer_sync", None)
    patches.set(strategy, "model_to_device", lambda: None)
    patches.set(strategy, "configure_ddp", lambda: None)
    patches.set(strategy.precision_plugin, "convert_module", lambda module: module)
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    patches.set(module, "_ddp_params_and_buffers_to_ignore", names)
    return patches


def model_stays_in_place(strategy: Any) -> Patches:
    """Let DDP's `teardown` neither rebuild the norm layers nor move shards off their mesh's device."""
    patches = Patches()
    patches.set(strategy, "_layer_sync", None)
    patches.set(strategy, "_optimizers", [])
    if strategy.lightning_module is not None:
        patches.set(strategy.lightning_module, "cpu", lambda: None)
    return patches
