"""Makes a traced step run on this rank alone, and keep the tensors that it would keep on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_lockstep import torch_compat
from lightning_lockstep.patches import Patches

# Of `dropout_p`, among the arguments of `scaled_dot_product_attention`.
_DROPOUT_POSITION = 4


def keep_to_one_rank(root: nn.Module, device: torch.device) -> None:
    """Keep SyncBatchNorm and metrics from calling the other ranks.

    Call it inside `with_tensors_replaced`, which undoes it.

    Metrics look at values and take little memory, so they are left out.
    """
    for layer in root.modules():
        if isinstance(layer, nn.SyncBatchNorm):
            vars(layer)["forward"] = torch_compat.BatchNorm.forward.__get__(layer)
        elif isinstance(layer, Metric) and not (layer.is_differentiable and list(layer.parameters())):
            vars(layer).update(dict.fromkeys(("forward", "update", "compute"), lambda *_, **__: _zero(device)))


def _zero(device: torch.device) -> Tensor:
    return torch.zeros((), device=device)


def as_on_cuda() -> Patches:
    """Make the CPU keep the tensors for backward that CUDA would.

    CUDA's attention is fused with dropout too, and its autocast widens more operators to fp32.
    """

    def attend_without_dropout(
        stock: Callable[..., Tensor], *args: Any, dropout_p: float = 0.0, **kwargs: Any
    ) -> Tensor:
        if len(args) > _DROPOUT_POSITION:
            args = (*args[:_DROPOUT_POSITION], 0.0, *args[_DROPOUT_POSITION + 1 :])
        return stock(*args, **kwargs)

    def widen(stock: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return stock(input.float() if torch.is_autocast_enabled("cpu") else input, *args, **kwargs)

    patches = Patches()
    patches.wrap(F, "scaled_dot_product_attention", attend_without_dropout)
    for name in ("layer_norm", "group_norm", "softmax", "log_softmax"):
        patches.wrap(F, name, widen)
    return patches
