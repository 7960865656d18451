"""Where the gathered copy of a sharded tensor belongs.

Ranks gather on the device on which they compute. A sharded tensor may lie on the CPU all the same: the user has moved
it there, or `cpu_offload` has. Offloaded weights must meet activations on the device, and the optimizer's state on the
CPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_lockstep.sharding.living import living_models, stepping_optimizers
from lightning_lockstep.sharding.tensors.origins import origin_of


def is_offloaded(tensor: DTensor) -> bool:
    """Whether it lies on the CPU only because of `cpu_offload`."""
    origin = origin_of(tensor)
    was_moved = origin is not None and origin.was_moved_to_cpu
    return tensor.is_cpu and tensor.device_mesh.device_type != "cpu" and not was_moved


def device_for(tensor: DTensor, func: Callable[..., Any], operands: Sequence[Tensor]) -> torch.device:
    """The device on which a call of `func` with these operands needs the whole of `tensor`."""
    if not is_offloaded(tensor):
        return tensor.device
    for operand in operands:
        if not operand.is_cpu:
            return operand.device
    plain = [operand for operand in operands if not isinstance(operand, DTensor)]
    # Indices and single numbers may lie on the CPU in any call.
    meets_cpu_values = any(operand.ndim and operand.is_floating_point() for operand in plain)
    if meets_cpu_values or func in (Tensor.numpy, Tensor.__array__) or _is_updating():
        return tensor.device
    return torch.device(tensor.device_mesh.device_type)


def _is_updating() -> bool:
    """Whether an optimizer's own code is running, and not the forward pass in its closure."""
    is_in_closure = torch.is_grad_enabled() or any(model.is_running for model in living_models)
    return bool(stepping_optimizers) and not is_in_closure
