"""Puts what a sharded model keeps whole on its device: buffers, metrics and some parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_lockstep import torch_compat
from lightning_lockstep.layout import is_sharded
from lightning_lockstep.trees import leaves_of_type


def move_in_place(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Move the tensors' values to `device`, and keep the objects. Those on the meta device stay there."""
    for tensor in tensors:
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device)


def place_metrics(root: nn.Module, device: torch.device) -> None:
    """Move the states of the model's metrics to `device`. They are neither parameters nor buffers."""
    metrics = {name: module for name, module in root.named_modules() if isinstance(module, Metric)}
    for name, metric in metrics.items():
        if any(state.is_meta for state in leaves_of_type(metric.metric_state, Tensor)):
            raise ValueError(
                f"The metric {name} was built on the meta device, which loses its initial state. Build it under "
                "init_module(empty_init=True), or inside `with torch.device('cpu'):`."
            )
    registered = {*root.parameters(), *root.buffers()}

    def moved(tensor: Tensor) -> Tensor:
        if is_sharded(tensor):  # the metric has a layer in common with the model
            return tensor
        if tensor.is_meta:  # it is filled later, or it is the probe by which a metric learns its device
            return tensor if tensor in registered else torch.empty_like(tensor, device=device)
        return tensor.cpu().to(device)  # by way of the CPU, for the reason that `place_again` gives

    for metric in metrics.values():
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
