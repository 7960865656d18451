"""Where Lightning's DDP strategy and its connectors assume something that a sharded model cannot grant."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_lockstep.patches import Patches, replacement
from lightning_lockstep.strategies.contract import Namespace


def strategy_registry(namespace: Namespace) -> Any:
    return namespace.find("strategies:STRATEGY_REGISTRY" if namespace.is_fabric else "strategies:StrategyRegistry")


def allow_fsdp_names_on_cpu(namespace: Namespace, patches: Patches) -> None:
    """Both connectors refuse these names without a GPU, before they look at the registry."""
    if namespace.is_fabric:
        patches.set(namespace.find("connector:"), "_FSDP_ALIASES", ())
        return
    names = namespace.find("strategies:FSDPStrategy").get_registered_strategies()
    stock = list(names)
    names.clear()
    patches.callback(names.extend, stock)


def set_device_mesh(module: Any, mesh: Any) -> None:
    if module is not None:
        module._device_mesh = mesh


def starts_scripts(strategy: Any) -> bool:
    return bool(strategy._start_method == "popen" and not strategy.cluster_environment.creates_processes_externally)


def overrides(strategy: object, ours: type, name: str) -> bool:
    return getattr(getattr(strategy, name), "__func__", None) is not getattr(ours, name)


def is_called_to_save() -> bool:
    """Whether the Trainer itself called the caller, for a checkpoint. We gather its shards later, one at a time."""
    return sys._getframe(2).f_code.co_name in ("dump_checkpoint", "_get_lightning_module_state_dict")


def after_launched_function(launcher: Any, end: Callable[[BaseException | None], None]) -> None:
    """Fabric tells its strategy nothing when the function given to `launch` is over."""
    vars(launcher)["launch"] = replacement(launcher, "launch", partial(_launch, launcher.launch, end))


def _launch(launch: Callable[..., Any], end: Callable[..., None], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(next(iter(getattr(function, "args", ())), None), "__name__", "") == "_do_nothing":
        return launch(function, *args, **kwargs)  # the rest of the script is the run
    try:
        result = launch(function, *args, **kwargs)
    except BaseException as error:
        end(error)
        raise
    end(None)
    return result


def set_device(namespace: Namespace, module: nn.Module, device: torch.device) -> None:
    """What `self.device` answers. Lightning sets it as it moves a model, which sharding does in its place."""
    for inner in module.modules():
        if isinstance(inner, namespace.find("core:LightningModule")):
            vars(inner)["_device"] = device


def call_as_forward(model: nn.Module, module: nn.Module, step: str, args: Any, kwargs: Any) -> Any:
    """Run a step method where `forward` would run, between the hooks."""
    with Patches() as patches:

        def run_step(*args: Any, **kwargs: Any) -> Any:
            patches.close()
            return getattr(module, step)(*args, **kwargs)

        patches.set(module, "forward", run_step)
        return model(*args, **kwargs)


def model_already_set_up(strategy: Any) -> Patches:
    """Let DDP's `setup` build the optimizers, but neither convert, move, wrap nor broadcast the model."""
    patches, module = Patches(), strategy.lightning_module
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


def calling_fabric(strategy: Any) -> Any:
    """A strategy is not told which Fabric it serves. None if something else has called it."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    fabrics = (caller for caller in callers if isinstance(caller, strategy.namespace.find("fabric:Fabric")))
    return next((fabric for fabric in fabrics if fabric._strategy is strategy), None)
