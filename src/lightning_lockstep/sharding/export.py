"""Lets one rank trace, script or export a model that we have sharded or compiled.

torch's exporters get the model plain, with whole weights.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.patches import SharedPatch
from lightning_lockstep.sharding.plain import as_plain, has_added_methods
from lightning_lockstep.sharding.running.unit import unit_of
from lightning_lockstep.sharding.running.weights import parameter_of
from lightning_lockstep.sharding.tensors.gathering import on_demand


@contextlib.contextmanager
def exporting_plain_models() -> Iterator[None]:
    """Wrap torch's exporters. They read a module before they run it, so no hook of its would do."""
    with contextlib.ExitStack() as stack:
        for patch in _patches():
            stack.enter_context(patch.in_use())
        yield


@functools.cache
def _patches() -> list[SharedPatch]:
    return [SharedPatch(owner, name, _export) for owner, name in torch_compat.exporters()]


def _export(export: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    module = next((each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)), None)
    if module is None:
        return export(*args, **kwargs)
    wholes: dict[int, nn.Parameter] = {}
    if _has_sharded_parts(module):  # it gathers as one rank alone may
        wholes = {id(parameter_of(each)): _whole(each) for each in module.parameters()}
    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, torch.jit.ScriptModule) or not (wholes or has_added_methods(layer)):
                continue
            stack.enter_context(as_plain(layer))
            own = torch_compat.own_parameters(layer)
            table = {
                name: each if each is None else wholes.get(id(parameter_of(each)), each) for name, each in own.items()
            }
            torch_compat.set_parameter_table(layer, table)
        return export(*args, **kwargs)


def _has_sharded_parts(module: nn.Module) -> bool:
    if any(map(unit_of, module.modules())):
        return True
    return any(is_sharded(parameter_of(each)) for each in module.parameters())


def _whole(parameter: Tensor) -> nn.Parameter:
    """Copy a parameter with all its values, so that the exported program keeps those of this moment."""
    shard = parameter_of(parameter)  # inside its unit's forward pass, a layer holds the gathered copy
    with torch.inference_mode(False), torch.no_grad():
        values = on_demand(shard) if is_sharded(shard) else shard
        return nn.Parameter(values.clone(), parameter.requires_grad)  # without the padding
