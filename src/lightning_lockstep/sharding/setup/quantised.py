"""bitsandbytes' weights: packed values in the parameter, and their scales in its attributes, which stay whole."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_lockstep.comm import Group
from lightning_lockstep.replication.state import broadcast_tensors


def can_be_gathered(parameter: nn.Parameter, dtype: torch.dtype | None) -> bool:
    """Whether the parameter still works after it is gathered in `dtype`.

    An 8-bit layer computes with an attribute instead, and packed values that pose as floats must not be cast.
    """
    is_cast = parameter.is_floating_point() and dtype not in (None, parameter.dtype)
    return not hasattr(parameter, "CB") and not (hasattr(parameter, "quant_state") and is_cast)


def quantise_on(root: nn.Module, device: torch.device) -> None:
    """Move the quantised layers to `device`.

    A layer quantises its weight when it is first moved, and takes its scales along after that.
    """
    for layer in root.modules():
        if any(is_quantised(p) and not p.is_meta for p in layer.parameters(recurse=False)):
            layer.to(device)


def broadcast_scales(root: nn.Module, group: Group) -> None:
    """Give all ranks the first one's scales, to go with its packed values."""
    quantised = filter(is_quantised, root.parameters())
    broadcast_tensors([scale for parameter in quantised for scale in _scales(parameter)], group)


def is_quantised(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "quant_state") or hasattr(parameter, "CB")


def _scales(holder: object) -> Iterator[Tensor]:
    for name, value in vars(holder).items():
        if name in ("quant_state", "state2") and value is not None:
            yield from _scales(value)
        elif name in ("absmax", "offset", "SCB") and isinstance(value, Tensor):
            yield value
