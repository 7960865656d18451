"""Lets one rank trace, script or export a sharded model: torch's exporters get it plain, with whole weights."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.patches import Patches
from lightning_lockstep.sharding.plain import as_plain
from lightning_lockstep.sharding.running.unit import unit_of
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.sharding.tensors.gathering import on_demand


@contextlib.contextmanager
def exporting_whole_models() -> Iterator[None]:
    """Wrap torch's exporters. They take a module's parameters before they run it, so no hook of its would do."""
    with Patches() as patches:
        for path, name in torch_compat.EXPORTERS:
            patches.wrap(importlib.import_module(path), name, _export_whole)
        yield


def _export_whole(export: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    module = next((each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)), None)
    if module is None or not _has_sharded_parts(module):
        return export(*args, **kwargs)
    with _plain_and_whole(module):
        return export(*args, **kwargs)


def _has_sharded_parts(module: nn.Module) -> bool:
    return any(map(unit_of, module.modules())) or any(is_sharded(parameter_of(each)) for each in module.parameters())


@contextlib.contextmanager
def _plain_and_whole(module: nn.Module) -> Iterator[None]:
    """Make the module an ordinary one inside the context. It gathers as one rank alone may."""
    wholes: dict[int, nn.Parameter] = {id(parameter): _whole(parameter) for parameter in module.parameters()}
    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, torch.jit.ScriptModule):  # sharding has left it as it was
                continue
            stack.enter_context(as_plain(layer))
            own = torch_compat.own_parameters(layer)
            torch_compat.set_parameter_table(
                layer, {name: wholes.get(id(parameter)) for name, parameter in own.items()}
            )
        yield


def _whole(parameter: Tensor) -> nn.Parameter:
    """Copy a parameter with all its values, so that the exported program keeps those of this moment."""
    shard = parameter_of(parameter)  # inside its unit's forward pass, a layer holds the gathered copy
    with torch.inference_mode(False), torch.no_grad():
        values = on_demand(shard) if is_sharded(shard) else shard
        return nn.Parameter(values.clone(), parameter.requires_grad)  # without the padding
