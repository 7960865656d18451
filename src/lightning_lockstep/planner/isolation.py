"""Lets the user's code run on substitutes for a model's tensors, and takes back whatever it does to the model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_lockstep import torch_compat
from lightning_lockstep.patches import Patches
from lightning_lockstep.planner.undoing import undoing_changes
from lightning_lockstep.replication.batchnorm.interception import keeping_to_one_rank
from lightning_lockstep.sharding.plain import as_plain

# Of `dropout_p`, among the arguments of `scaled_dot_product_attention`.
_DROPOUT_POSITION = 4


@contextlib.contextmanager
def with_tensors_replaced(root: nn.Module, make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace each of the model's tensors by what `make` gives for it, until the block ends.

    Inside, the layers are unsharded, and have copies of their attributes. BatchNorm calls no other rank.
    """
    made: dict[int, Tensor] = {}

    def convert(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in made:
            tensor = make(value)
            made[id(value)] = nn.Parameter(tensor, value.requires_grad) if isinstance(value, nn.Parameter) else tensor
        return made[id(value)]

    with contextlib.ExitStack() as stack:
        layers = list(root.modules())
        for layer in layers:
            stack.enter_context(as_plain(layer))
            stack.enter_context(torch_compat.as_if_not_sharded(layer))
            vars(layer).update(torch_compat.copied_attributes(vars(layer), convert))
        stack.enter_context(undoing_changes(*layers))
        stack.enter_context(keeping_to_one_rank())
        yield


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
