"""Puts what a sharded model keeps whole on its device: buffers, metrics and some parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import is_sharded


def move_in_place(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Move the tensors' values to `device`, and keep the objects. Those on the meta device stay there."""
    for tensor in tensors:
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device)


def place_metrics(root: nn.Module, device: torch.device) -> None:
    """Move the states of the model's metrics to `device`. They are neither parameters nor buffers."""

    def moved(tensor: Tensor) -> Tensor:
        if is_sharded(tensor):  # the metric has a layer in common with the model
            return tensor
        return tensor.cpu().to(device)  # by way of the CPU, for the reason that `place_again` gives

    for name, metric in root.named_modules():
        if isinstance(metric, Metric):
            if metric.device.type == "meta":
                raise ValueError(
                    f"The metric {name} was built on the meta device, which loses its initial state. Build it inside "
                    "`with torch.device('cpu'):`."
                )
            torch_compat.convert_tensors(metric, moved)


def place_again(root: nn.Module, device: torch.device) -> None:
    """Move all that is not sharded to `device`, for a later run of a sharded model.

    By then Lightning has moved the logged metrics to the CPU, and `setup` may have added tensors. On one device all
    tensors go to the CPU and back between runs. So what an evaluation made in inference mode can be trained with, and
    here it is copied to the same end.
    """
    place_metrics(root, device)
    move_in_place((parameter for parameter in root.parameters() if not is_sharded(parameter)), device)
    placed: dict[Tensor, Tensor] = {}
    for layer in root.modules():
        for name, buffer in layer.named_buffers(recurse=False, remove_duplicate=False):
            setattr(layer, name, placed.setdefault(buffer, buffer.to(device, copy=buffer.is_inference())))
