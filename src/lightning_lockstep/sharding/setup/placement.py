"""Puts what a sharded model keeps whole on its device: buffers, metrics and some parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torchmetrics import Metric

from lightning_lockstep import torch_compat


def move_in_place(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device)


def place_metrics(root: nn.Module, device: torch.device) -> None:
    """Their states are neither parameters nor buffers."""
    for name, metric in root.named_modules():
        if isinstance(metric, Metric):
            if metric.device.type == "meta":
                raise ValueError(
                    f"The metric {name} was built on the meta device, which loses its initial state. Build it inside "
                    "`with torch.device('cpu'):`."
                )
            # By way of the CPU, for the reason that `place_again` gives. It may share a sharded layer with the model.
            torch_compat.convert_tensors(metric, lambda t: t if isinstance(t, DTensor) else t.cpu().to(device))


def place_again(root: nn.Module, device: torch.device) -> None:
    """For a later run. By then Lightning has moved the logged metrics to the CPU, and `setup` may have added tensors.

    On one device all tensors go to the CPU and back between runs. So what an evaluation made in inference mode can be
    trained with, and here it is copied to the same end.
    """
    place_metrics(root, device)
    move_in_place((parameter for parameter in root.parameters() if not isinstance(parameter, DTensor)), device)
    placed: dict[Tensor, Tensor] = {}
    for layer in root.modules():
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
            setattr(layer, name, placed.setdefault(buffer, buffer.to(device, copy=buffer.is_inference())))
